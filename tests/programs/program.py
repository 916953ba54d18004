"""A training program as plain data. Its repr is Python that makes it again."""

from typing import NamedTuple


class Layout(NamedTuple):
    """Where a program runs. The reference needs only the number of ranks and the stage."""

    size: int
    nodes: str = ""  # As in SHOAL_SPLIT.
    backend: str = "shoal"
    device: str = "cpu"
    offload: bool = False
    stage: int | None = None  # Of the engine. None is for shoal.optim.

    @property
    def name(self):
        stage = "optim" if self.stage is None else f"stage{self.stage}"
        place = "offload" if self.offload else self.device
        return f"{stage}-{self.backend}-{place}-{self.size}" + "-split" * bool(self.nodes)

    @property
    def splits_weights(self):
        return self.stage == 3 and self.size > 1 and (bool(self.nodes) or self.device != "cpu")


class Setup(NamedTuple):
    """What a program does before its first step."""

    rule: str = "sgd"
    dtype: str = "float32"
    # A letter for each parameter: "t" trains, "f" is frozen in the optimizer, "l" is left out of
    # it until add_param_group, and "s" has a torch optimizer beside it. The first is "t".
    roles: str = "ttttt"
    buffers: str = ""  # Of "c" for a constant, "n" for BatchNorm and "a" for a moving average.
    is_large: bool = False
    is_flat: bool = False  # Whether the parameters are views of one tensor.
    takes_aliases: bool = False
    max_grad_norm: float | None = None
    loss_scale: float | str | None = None
    accumulation: int = 1
    # Under FSDP2, this puts every block into each rank's backward call, whatever it leaves out.
    input_requires_grad: bool = True


class Program(NamedTuple):
    layout: Layout
    setup: Setup
    steps: list  # Each is the name of a method of Script, and then its arguments.

    def __str__(self):
        steps = "".join(f"    {step},\n" for step in self.steps)
        return f"Program({_brief(self.layout)}, {_brief(self.setup)}, [\n{steps}])"


def _brief(record):
    defaults = record._field_defaults
    given = (f"{k}={v!r}" for k, v in record._asdict().items() if defaults.get(k, ()) != v)
    return f"{type(record).__name__}({', '.join(given)})"
