"""The modules that stand in for linear layers and embeddings."""

from typing import Any

import torch
from torch import nn

from shoal._compat.modules import ConvertibleModule
from shoal.inference._plan import Cut


class SplitLayer(ConvertibleModule):
    def __init__(
        self,
        executor: Any,
        part: Any,
        cut: Cut,
        weights: str,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        super().__init__()
        self.executor, self.part, self.cut, self.weights = executor, part, cut, weights
        # Models ask a layer's weight for its type and device.
        self.weight = nn.Parameter(torch.empty(0, dtype=dtype, device=device), False)
        heads = [head for head, count in enumerate(cut.copies) for _ in range(count)]
        self._heads = torch.tensor(heads, dtype=torch.int64, device=device)
        self.register_state_dict_pre_hook(_refuse_state_dict)  # type: ignore[no-untyped-call]

    def _on_convert(self, fn: Any, recurse: bool = True) -> Any:
        if (device := fn(self.weight.detach()).device) != self.weight.device:
            raise RuntimeError(
                f"shoal: a model from init_inference cannot be moved to {device}. Give "
                "init_inference that device."
            )
        return super()._on_convert(fn, recurse)

    def extra_repr(self) -> str:
        shape = f"{sum(map(len, self.cut.outputs))} x {len(self.cut.inputs)}"
        return f"{shape}, {self.weights}, join={self.cut.join}"


def _refuse_state_dict(*_: object) -> None:
    raise RuntimeError(
        "shoal: a model from init_inference has no state_dict, since each rank holds a packed "
        "part of it. Save the model before splitting it."
    )


class SplitLinear(SplitLayer):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        cut = self.cut
        if cut.slices_input:
            x = x[..., cut.inputs.start : cut.inputs.stop]
        y: torch.Tensor = self.executor.apply(self.part, x, self.weight.dtype)
        if cut.copies:
            heads = y.unflatten(-1, (len(cut.copies), -1))
            y = heads.index_select(-2, self._heads).flatten(-2)
        return y


class SplitEmbedding(SplitLayer):
    @property
    def num_embeddings(self) -> int:
        return self.cut.starts[-1] if self.cut.starts else len(self.cut.outputs[0])

    def forward(self, ids: torch.Tensor) -> torch.Tensor:
        ids = as_ids(ids)
        if not ids.is_cpu:  # The CPU's executor checks them itself.
            check_ids(ids, self.num_embeddings)
        rows: torch.Tensor = self.executor.look_up(self.part, ids)
        return rows.to(self.weight.dtype)


def check_ids(ids: torch.Tensor, count: int) -> None:
    if len(wrong := ids[(ids < 0) | (ids >= count)]):
        raise ValueError(
            f"shoal: token id {int(wrong[0])} is out of range: this model has 0 to {count - 1}"
        )


def as_ids(ids: torch.Tensor) -> torch.Tensor:
    if ids.is_floating_point():
        raise ValueError(f"shoal: token ids and positions must be integers, not {ids.dtype}")
    return ids.long().contiguous()
