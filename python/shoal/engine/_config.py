"""A DeepSpeed config's settings, with DeepSpeed's defaults."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch

from shoal._document import ConfigError, Document, Source
from shoal.engine._check import Check, Findings
from shoal.engine._keys import KEPT_IN_FLOAT32
from shoal.engine._spellings import as_flag

TOTAL = "train_batch_size"
MICRO = "train_micro_batch_size_per_gpu"
ACCUMULATION = "gradient_accumulation_steps"
FLOAT8_GRADIENTS = "zero_optimization.zero_quantized_gradients"
FLOAT8_WEIGHTS = "zero_optimization.zero_quantized_weights"

_DEFAULTS = {
    "gradient_clipping": 1.0,
    "steps_per_print": None,
    "wall_clock_breakdown": False,
    "dataloader_drop_last": False,
    "optimizer.type": None,
    "scheduler.type": None,
    "fp16.enabled": False,
    "fp16.auto_cast": False,
    "fp16.loss_scale": 0.0,
    "fp16.initial_scale_power": 16,
    "fp16.loss_scale_window": 1000,
    "fp16.hysteresis": 2,
    "fp16.consecutive_hysteresis": False,
    "fp16.min_loss_scale": 1.0,
    "bf16.enabled": False,
    "torch_autocast.enabled": False,
    "torch_autocast.dtype": None,
    "zero_optimization.stage": 0,
    "data_types.grad_accum_dtype": None,
    KEPT_IN_FLOAT32: "auto",
    FLOAT8_GRADIENTS: False,
    FLOAT8_WEIGHTS: False,
}

# An "auto" batch size follows from these others.
_FOLLOWS_FROM = {TOTAL: [MICRO], MICRO: [TOTAL], ACCUMULATION: [TOTAL, MICRO]}


class Choice(NamedTuple):
    """The optimizer or the scheduler."""

    kind: str
    params: dict[str, Any]


@dataclass(frozen=True)
class Config:
    """`config["fp16.enabled"]` is a key's value. Configs are equal if they train alike."""

    values: dict[str, Any]
    name: str = field(compare=False)
    as_written: dict[str, Any] = field(compare=False)
    notices: list[str] = field(compare=False)
    #: False for a Trainer that was given no config, and so is to train as it would under DDP.
    is_deepspeeds: bool = True

    def __getitem__(self, key: str) -> Any:
        return self.values[key]

    @property
    def dtype(self) -> torch.dtype:
        """What the weights are cast to. Under float32 they are left as they are."""
        if self["fp16.enabled"]:
            return torch.float16
        return torch.bfloat16 if self["bf16.enabled"] else torch.float32

    @property
    def asks_to_offload_parameters(self) -> bool:
        zero = self.as_written.get("zero_optimization") or {}
        device = (zero.get("offload_param") or {}).get("device")
        return device == "cpu" or as_flag(zero.get("cpu_offload_param")) is True

    @property
    def asks_for_float8(self) -> bool:
        return bool(self[FLOAT8_GRADIENTS] or self[FLOAT8_WEIGHTS])

    @property
    def asks_for_offload(self) -> bool:
        device = self.values.get("zero_optimization.offload_optimizer.device")
        return device == "cpu" or bool(self.values.get("zero_optimization.cpu_offload"))

    def choice(self, section: str) -> Choice | None:
        prefix = f"{section}.params."
        params = {k.removeprefix(prefix): v for k, v in self.values.items() if k.startswith(prefix)}
        kind = self[f"{section}.type"]
        return Choice(kind, params) if kind else None

    def error(self, cause: str) -> ConfigError:
        return ConfigError(f"shoal: {self.name}: {cause}")


def read_config(
    source: Source,
    ranks: int,
    *,
    auto: Mapping[str, Any] | None = None,
    defaults: Mapping[str, Any] | None = None,
    replaced: Collection[str] = (),
    strict: bool = False,
) -> Config:
    """`replaced` names the sections for which the script has its own object."""
    document = Document(source)
    notices = [
        f'{document.name}: "{section}" has no effect, because the script gives its own'
        for section in replaced
        if document.root.pop(section, None)
    ]
    check = Check(document, auto or {})
    values = {**_DEFAULTS, **(defaults or {}), **check.values}
    faults = check.faults

    unresolved = [
        key
        for key in check.unresolved
        if key not in _FOLLOWS_FROM or not values.keys() >= set(_FOLLOWS_FROM[key])
    ]
    if ACCUMULATION in unresolved:
        unresolved = check.unresolved
    if unresolved:
        faults.add(
            None,
            f'these keys say "auto": {", ".join(unresolved)}. Write their values, pass them as '
            'initialize(auto={"key": value}), or use shoal.huggingface.Trainer.',
        )
    if values["fp16.enabled"] and values["bf16.enabled"]:
        faults.add(None, '"fp16" and "bf16" are both enabled; choose one')
    if not faults.count:
        _complete_batch_sizes(values, ranks, faults)

    # An unknown key is often the cause of another fault.
    if faults.count or (strict and check.unknown.count):
        lines = [*faults.lines(), *check.unknown.lines()]
        heading = ["the config has these faults:"] if len(lines) > 1 else []
        raise ConfigError("shoal: " + "\n  ".join([*heading, *lines]))
    notices += check.unknown.lines()
    if check.ignored:
        notices.append(
            f"{document.name}: these keys only tune DeepSpeed, and have no effect: "
            + ", ".join(check.ignored)
        )
    return Config(values, document.name, document.root, notices)


def _complete_batch_sizes(values: dict[str, Any], ranks: int, faults: Findings) -> None:
    given = {key: values[key] for key in (TOTAL, MICRO, ACCUMULATION) if key in values}
    total, micro, steps = map(values.get, (TOTAL, MICRO, ACCUMULATION))
    if total:
        steps = steps or (max(total // (micro * ranks), 1) if micro else 1)
        micro = micro or total // (steps * ranks)
    elif micro:
        steps = steps or 1
        total = micro * steps * ranks
    else:
        faults.add(None, f'it must give "{TOTAL}" or "{MICRO}"')
        return
    if total != micro * steps * ranks:
        listed = ", ".join(f'"{key}" is {value}' for key, value in given.items())
        faults.add(
            None,
            f"{listed}, which does not fit {ranks} rank{'s' * (ranks > 1)}: {TOTAL} must be "
            f"{MICRO} x {ACCUMULATION} x ranks",
        )
    values |= {TOTAL: total, MICRO: micro, ACCUMULATION: steps}
