"""DeepSpeed's config keys, and what each is to Shoal."""

import inspect
import math
import numbers
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, Union

import torch

from shoal.engine._spellings import as_count, as_flag, as_number


@dataclass(frozen=True)
class Setting:
    """A key that takes effect."""

    expected: str  # Completes "must be ...".
    accepts: Callable[[Any], bool]
    convert: Callable[[Any], Any] = lambda value: value
    #: Reads the other spellings, in the sections that allow them.
    respell: Callable[[Any], Any] = lambda value: value


class Tuning:
    """A key that changes only DeepSpeed's speed, memory or logs."""


def _is_off(value: Any) -> bool:
    return not (value.get("enabled", value) if isinstance(value, dict) else value)


@dataclass(frozen=True)
class Missing:
    """A key that would change the result, and is refused unless it is turned off."""

    feature: str
    is_off: Callable[[Any], bool] = _is_off
    is_setting_otherwise: bool = False


Rule = Union[Setting, Tuning, Missing, "Rules"]
Rules = Mapping[str, Rule]


def _is_number(value: Any) -> bool:
    size: Any = abs(value) if isinstance(value, numbers.Real) else math.inf
    return size < 1e300 and not isinstance(value, bool)


def _is_amount(value: Any) -> bool:
    return _is_number(value) and value >= 0


def _count(least: int, most: int | None = None) -> Setting:
    return Setting(
        f"a whole number from {least}" + (f" to {most}" if most else " up"),
        lambda value: _is_number(value) and least <= value <= (most or 2**62) and value % 1 == 0,
        int,
        as_count,
    )


def _one_of(*choices: str) -> Setting:
    return Setting(" or ".join(f'"{choice}"' for choice in choices), choices.__contains__)


def _are_patterns(value: Any) -> bool:
    if not isinstance(value, list) or not all(isinstance(name, str) for name in value):
        return False
    try:
        for name in value:
            re.compile(name.replace("*", ".*"))
    except (re.error, OverflowError, RecursionError):
        return False
    return True


def _type_among(expected: str, types: Mapping[str, torch.dtype]) -> Setting:
    return Setting(
        expected,
        lambda value: str(value).removeprefix("torch.") in types,
        lambda value: types[str(value).removeprefix("torch.")],
    )


def _tuning(names: str) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Tuning())


def _unless(feature: str, *harmless: object) -> Missing:
    return Missing(feature, lambda value: value in harmless)


_FLAG = Setting("true or false", lambda value: isinstance(value, bool), respell=as_flag)
_AMOUNT = Setting("a number from 0 up", _is_amount, float, as_number)
_NAME = Setting("a name", lambda value: isinstance(value, str))
_ANYTHING = Setting("", lambda _: True)
_RATES = Setting(
    "a number from 0 up, or a list with one for each parameter group",
    lambda value: all(map(_is_amount, value if isinstance(value, list) else [value])),
)
_BETAS = Setting(
    "a list of two numbers from 0 to below 1",
    lambda v: isinstance(v, list) and len(v) == 2 and all(_is_amount(b) and b < 1 for b in v),
    lambda value: tuple(map(float, value)),
)

_HALF_TYPES = {
    **dict.fromkeys(["bfloat16", "bf16"], torch.bfloat16),
    **dict.fromkeys(["float16", "fp16", "half"], torch.float16),
}
_TYPES = {**_HALF_TYPES, **dict.fromkeys(["float32", "fp32", "float"], torch.float32)}

_OFFLOAD_DEVICE = _unless("NVMe offload", "cpu", "none")
_OFFLOAD: Rules = {
    "device": _OFFLOAD_DEVICE,
    **_tuning(
        """buffer_count buffer_size cpuadam_cores_perc fast_init max_in_cpu nvme_path pin_memory
        pipeline pipeline_read pipeline_write ratio super_offload"""
    ),
}

# DeepSpeed takes these with or without "stage3_".
_STAGE_3 = """allgather_sequential gather_16bit_weights_on_model_save max_live_parameters
    gather_fp16_weights_on_model_save max_reuse_distance model_persistence_threshold
    module_granularity_threshold param_persistence_threshold prefetch_bucket_size
    use_all_reduce_for_fetch_params"""

_ZERO: Rules = {
    "stage": _count(0, 3),
    "zero_quantized_gradients": _FLAG,
    "zero_quantized_weights": _FLAG,
    "offload_optimizer": {
        **_OFFLOAD,
        "device": replace(_OFFLOAD_DEVICE, is_setting_otherwise=True),
    },
    "cpu_offload": _FLAG,
    "offload_param": _OFFLOAD,
    "zenflow": _unless("ZenFlow", False),
    "zero_quantized_nontrainable_weights": Missing(
        "quantised frozen weights", lambda value: as_flag(value) is False
    ),
    **_tuning(_STAGE_3),
    **{f"stage3_{name}": rule for name, rule in _tuning(_STAGE_3).items()},
    **_tuning(
        """allgather_bucket_size allgather_partitions compute_grad_norm contiguous_gradients
        cpu_offload_param cpu_offload_params cpu_offload_use_pin_memory
        elastic_checkpoint enable_sanity_checks ignore_unused_parameters leaf_module legacy_stage1
        load_from_fp32_weights log_trace_cache_warnings memory_efficient_linear
        mics_hierarchical_params_gather mics_shard_size overlap_comm override_module_apply
        parameter_alignment pipeline_loading_checkpoint reduce_bucket_size reduce_scatter reflow
        retain_gpu_grad_partition_until_step round_robin_gradients
        save_muon_momentum_buffer_in_memory sub_group_size use_multi_rank_bucket_allreduce
        zero_hpz_partition_size zeropp_loco_param"""
    ),
}

#: The settings for which null means the default. Elsewhere it is more likely a value left out.
NULLABLE = {
    "zero_optimization.cpu_offload",
    "train_batch_size",
    "train_micro_batch_size_per_gpu",
    "gradient_accumulation_steps",
    "steps_per_print",
    "scheduler.params.warmup_max_lr",
    "torch_autocast.dtype",
    "data_types.grad_accum_dtype",
}

#: The setting for which "auto" is a value like any other.
KEPT_IN_FLOAT32 = "data_types.keep_in_fp32_modules"

#: All but the "params" of the optimizer and the scheduler, which depend on their types.
KEYS: Rules = {
    "train_batch_size": _count(1),
    "train_micro_batch_size_per_gpu": _count(1),
    "gradient_accumulation_steps": _count(1),
    "gradient_clipping": _AMOUNT,
    "steps_per_print": Setting(
        "a whole number from 1 up",
        lambda value: value == math.inf or _count(1).accepts(value),
        lambda value: int(min(value, 2**62)),
    ),
    "wall_clock_breakdown": _FLAG,
    "dataloader_drop_last": _FLAG,
    "optimizer": {"type": _NAME, "legacy_fusion": Tuning()},
    "scheduler": {"type": _NAME},
    "fp16": {
        "enabled": _FLAG,
        "auto_cast": _FLAG,
        "loss_scale": _AMOUNT,
        "initial_scale_power": _count(0, 127),
        "loss_scale_window": _count(1),
        "hysteresis": _count(0),
        "consecutive_hysteresis": _FLAG,
        "min_loss_scale": _AMOUNT,
        **_tuning("fp16_master_weights_and_grads fp16_opt_level opt_level"),
    },
    "bf16": {
        "enabled": _FLAG,
        **_tuning(
            """bf16_master_weights_and_grads bf16_optimizer_states check_grad_overflow
            immediate_grad_update"""
        ),
    },
    "torch_autocast": {
        "enabled": _FLAG,
        "dtype": _type_among('"bfloat16" or "float16"', _HALF_TYPES),
        "lower_precision_safe_modules": Tuning(),
    },
    "zero_optimization": _ZERO,
    "checkpoint": {
        "use_node_local_storage": Missing("checkpoints without a shared file system"),
        **_tuning(
            """checkpoint_serialization load_universal parallel_write tag_validation
            universal_skip_expert_fp32 writer"""
        ),
    },
    "data_types": {
        "grad_accum_dtype": _type_among('"fp32", "bf16" or "fp16"', _TYPES),
        "buffer_dtype": Missing("casting buffers"),
        "param_dtype": Missing("a weight type apart from fp16 and bf16"),
        "keep_in_fp32_modules": Setting(
            '"auto" or a list of name patterns',
            lambda value: value == "auto" or _are_patterns(value),
        ),
    },
    "tensor_parallel": Missing(
        "training with tensor parallelism",
        lambda value: isinstance(value, dict) and value.get("autotp_size") in (None, 0, 1),
    ),
    "pipeline": Missing("pipeline parallelism"),
    "sequence_parallel_size": _unless("sequence parallelism", 1),
    "moe": Missing("mixtures of experts (MoE)"),
    "expert_parallel": Missing("mixtures of experts (MoE)"),
    "gradient_allreduce_op": _unless("summing gradients in place of averaging them", "mean"),
    "managed_gradient_accumulation": _unless("unmanaged accumulation", True),
    "amp": Missing("Apex AMP"),
    "autotuning": Missing("autotuning"),
    "compression_training": Missing("compression"),
    "curriculum_learning": Missing("curriculum learning"),
    "data_efficiency": Missing("curriculum learning and token dropping"),
    "eigenvalue": Missing("quantisation-aware training"),
    "elasticity": Missing("elastic batch sizes"),
    "hybrid_engine": Missing("the hybrid engine"),
    "progressive_layer_drop": Missing("layer dropping"),
    "quantization": Missing("quantisation-aware training"),
    "quantize_training": Missing("quantisation-aware training"),
    "sparse_attention": Missing("sparse attention"),
    "weight_quantization": Missing("quantised weights"),
    **_tuning(
        """activation_checkpointing aio allgather_size comet comms_config comms_logger
        communication_data_type compile csv_monitor data_parallel_size datastates_ckpt
        deterministic_mode disable_allgather disable_python_gc dump_state flops_profiler
        fp32_allreduce gradient_predivide_factor graph_harvesting log_level memory_breakdown
        monitor_config nebula prescale_gradients seq_parallel_communication_data_type
        sparse_gradients tensorboard timers use_data_before_expert_parallelism vocabulary_size
        wandb zero_allow_untested_optimizer zero_force_ds_cpu_optimizer"""
    ),
}

_ADAM: Rules = {
    "lr": _AMOUNT,
    "betas": _BETAS,
    "eps": _AMOUNT,
    "weight_decay": _AMOUNT,
    "amsgrad": _FLAG,
    "maximize": _FLAG,
    "adam_w_mode": _FLAG,
    "torch_adam": _FLAG,
    "bias_correction": _unless("Adam without bias correction", True),
    "max_grad_norm": Missing('clipping here; give "gradient_clipping" instead'),
    **_tuning("foreach fp32_optimizer_states fused set_grad_none"),
}

_WARMUP: Rules = {
    "warmup_num_steps": _count(0),
    "warmup_type": _one_of("log", "linear"),
    "last_batch_iteration": _count(-1),
}
_WARMUP_RATES: Rules = {**_WARMUP, "warmup_min_lr": _RATES, "warmup_max_lr": _RATES}


def _arguments_of(kind: type) -> Rules:
    """The rules for a class of torch's, going by its arguments' defaults."""
    by_default = {bool: _FLAG, float: Setting("a number", _is_number, float)}
    _, *arguments = inspect.signature(kind).parameters.values()
    return {
        item.name: _ADAM.get(item.name) or by_default.get(type(item.default), _ANYTHING)
        for item in arguments
    }


def _subclasses(module: Any, base: type) -> dict[str, Rules | Missing]:
    found = inspect.getmembers(module, lambda x: inspect.isclass(x) and issubclass(x, base))
    return {name: _arguments_of(kind) for name, kind in found if name[0] != "_" and kind != base}


#: For the optimizer and the scheduler, the "params" of each type.
TYPES: dict[str, dict[str, Rules | Missing]] = {
    "optimizer": {
        **_subclasses(torch.optim, torch.optim.Optimizer),
        "Adam": _ADAM,
        "AdamW": _ADAM,
        **dict.fromkeys(["OneBitAdam", "OneBitLamb", "ZeroOneAdam"], Missing("1-bit optimizers")),
        **dict.fromkeys(
            ["Lamb", "Lion", "MuAdam", "MuAdamW", "MuSGD", "Muon", "LBFGS"],
            Missing("this optimizer; pass one of your own to initialize()"),
        ),
    },
    "scheduler": {
        **_subclasses(torch.optim.lr_scheduler, torch.optim.lr_scheduler.LRScheduler),
        "WarmupLR": _WARMUP_RATES,
        "WarmupDecayLR": {**_WARMUP_RATES, "total_num_steps": _count(1)},
        "WarmupCosineLR": {
            **_WARMUP,
            "total_num_steps": _count(1),
            "warmup_min_ratio": _AMOUNT,
            "cos_min_ratio": _AMOUNT,
        },
        **dict.fromkeys(
            ["LRRangeTest", "OneCycle"],
            Missing("this schedule; pass one of your own to initialize()"),
        ),
    },
}
