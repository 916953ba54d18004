"""Float8 casts, float8 training of linear layers, and collectives that send fewer bytes."""

from shoal.float8._casts import Quantized, dequantize, quantize
from shoal.float8._collectives import Feedback, all_gather, all_reduce, reduce_scatter
from shoal.float8._convert import Report, convert
from shoal.float8._ddp import HookState, ddp_hook

__all__ = [
    "Feedback",
    "HookState",
    "Quantized",
    "Report",
    "all_gather",
    "all_reduce",
    "convert",
    "ddp_hook",
    "dequantize",
    "quantize",
    "reduce_scatter",
]
