"""The C++ decoder's cache, inside the cache object that Transformers passes around."""

from typing import Any, NoReturn

import torch
from transformers.cache_utils import CacheLayerMixin, DynamicCache


class DecoderLayers(CacheLayerMixin):  # type: ignore[no-untyped-call]
    """Stands for all the layers at once."""

    is_sliding = False
    is_croppable = True

    def __init__(self, cache: Any) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.cache = cache
        self.is_initialized = True

    def update(self, *_: Any, **__: Any) -> NoReturn:
        raise ValueError(
            "shoal: this call needs the general path, which cannot read a cache that the C++ "
            "decoder has filled. Use init_inference(..., replace_with_kernel_inject=False)."
        )

    lazy_initialization = update

    def get_seq_length(self) -> int:
        return int(self.cache.length)

    def get_mask_sizes(self, query_length: int) -> tuple[int, int]:
        return self.get_seq_length() + query_length, 0

    def get_max_length(self) -> int:
        return -1

    def reset(self) -> None:
        self.cache.shorten(self.cache.length)

    def crop(self, tokens_to_remove: int) -> None:
        if tokens_to_remove > 0:
            raise ValueError(
                "shoal: crop takes the number of tokens to remove, as a negative number"
            )
        self.cache.shorten(-int(tokens_to_remove))

    def reorder_cache(self, beam_idx: torch.Tensor) -> None:
        self.cache.select(beam_idx.tolist())

    def batch_select_indices(self, indices: torch.Tensor) -> None:
        if self.cache.length:
            self.reorder_cache(torch.arange(self.cache.sequences)[indices])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.reorder_cache(torch.arange(self.cache.sequences).repeat_interleave(repeats))


def can_adopt(cache: Any) -> bool:
    return type(cache) is DynamicCache and (_is_adopted(cache) or cache.get_seq_length() == 0)


def adopt(cache: Any, decoder: Any) -> Any:
    """Gives the decoder's own cache. Callers expect the object that they passed to fill up."""
    if not _is_adopted(cache):
        cache.layers = [DecoderLayers(decoder.new_cache())]
        cache.layer_class_to_replicate = None
    return cache.layers[0].cache


def _is_adopted(cache: Any) -> bool:
    return bool(cache.layers) and type(cache.layers[0]) is DecoderLayers
