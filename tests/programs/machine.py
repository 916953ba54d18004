"""State machines that draw training programs.

A rule only appends steps. The whole program runs at the end, for one message to each rank.
"""

import sys

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, precondition, rule
from programs.model import COUNT
from programs.program import Program, Setup
from programs.script import EDITS, KEEPS, READS, RULES, WEIGHT_EDITS

ALL = 2**COUNT - 1


def one_of(*values):
    return st.sampled_from(values)


flags = st.booleans()
seeds = st.integers(0, 7)
subsets = one_of(ALL, ALL, ALL, ALL, *range(1, ALL))
readers = one_of(None, 0, 1, 2)
rules = one_of(*RULES)
# For each of three ranks, the parameters that it leaves out.
absences = st.one_of(
    st.just(()), subsets.map(lambda bits: (bits,) * 3), st.tuples(*[st.integers(0, ALL)] * 3)
)
orders = one_of(2, "inf", 1, 3)


def setups(roles, **fields):
    return st.builds(
        lambda **drawn: Setup(**drawn),  # Given the class, Hypothesis would fill every field.
        rule=rules,
        roles=st.tuples(*[one_of(*roles)] * (COUNT - 1)).map(lambda rest: "t" + "".join(rest)),
        buffers=one_of("", "c", "n", "a", "cna"),
        is_large=one_of(*[False] * 24, True),
        is_flat=one_of(False, False, False, True),
        max_grad_norm=one_of(None, None, 2.0),
        **fields,
    )


when_gradients_show = precondition(lambda self: self.shows_gradients)
between_updates = precondition(lambda self: self.is_between_updates)


class Programs(RuleBasedStateMachine):
    """The habits that scripts for shoal.optim and for the engine have in common."""

    shows_gradients = is_between_updates = True

    def __init__(self, pool):
        super().__init__()
        self.pool, self.layout, self.setup, self.steps = pool, pool.layout, None, []
        self.saved = set()  # The loads that would fit the optimizer as it is now.

    def begin(self, setup):
        self.setup, self.late = setup, setup.roles.count("l")

    def add(self, *step):
        self.steps.append(step)

    def rank(self, reader):
        """Sharded weights are read by all ranks together."""
        return None if reader is None or self.layout.splits_weights else reader % self.layout.size

    def visible(self, chosen):
        return chosen

    def teardown(self):
        if self.setup is not None and sys.exception() is None:  # Else the draw was given up.
            self.conclude()
            self.add("read_state")
            self.add("look_at_buffers")
            self.add("look")
            self.pool.check(Program(self.layout, self.setup, self.steps))

    @when_gradients_show
    @rule(how=one_of(*READS), chosen=subsets, reader=readers)
    def read_gradients(self, how, chosen, reader):
        self.add("read_gradients", how, self.visible(chosen), self.rank(reader))

    @when_gradients_show
    @rule(most=one_of(1.0, 1000.0), order=orders, foreach=one_of(None, False))
    def clip_norm(self, most, order, foreach):
        self.add("clip_norm", most, order, foreach)

    @when_gradients_show
    @rule()
    def clip_value(self):
        self.add("clip_value", 0.25)

    @rule(how=one_of(*WEIGHT_EDITS), chosen=subsets)
    def edit_weights(self, how, chosen):
        self.add("edit_weights", how, chosen)

    @rule(seed=seeds)
    def load_weights(self, seed):
        self.add("load_weights", seed)

    @between_updates
    @rule(chosen=st.integers(0, ALL))
    def freeze(self, chosen):
        self.add("freeze", chosen)

    @precondition(lambda self: self.layout.device == "cpu" and not self.layout.splits_weights)
    @rule(does=one_of(False, False, True))  # A fork takes as long as the rest of a program.
    def fork(self, does):
        if does and ("fork",) not in self.steps:
            self.add("fork")

    @rule()
    def look(self):
        self.add("look")

    @precondition(lambda self: self.is_between_updates and self.late)
    @rule()
    def add_param_group(self):
        self.late -= 1
        self.saved.clear()
        self.add("add_param_group")

    @rule(name=one_of("lr", "momentum", "weight_decay"), value=one_of(0.0625, 0.25, 0))
    def tune(self, name, value):
        self.add("tune", name, value)

    @rule(reader=readers, holds=flags)
    def read_state(self, reader, holds):
        self.add("read_state", self.rank(reader), holds)

    @rule(how=one_of("scale", "replace", "step", "delete", "clear", "reset"), chosen=subsets)
    def edit_state(self, how, chosen):
        self.add("edit_state", how, chosen)

    @rule()
    def save_or_load_state(self):
        self.add("load_state" if "state" in self.saved else "save_state")
        self.saved ^= {"state"}

    @between_updates
    @rule()
    def save_or_load(self):
        self.add("load" if "checkpoint" in self.saved else "save")
        self.saved ^= {"checkpoint"}


class OptimizerPrograms(Programs):
    @initialize(
        setup=setups(
            "ttttfls",
            dtype=one_of("float64", "float64", "float32", "bfloat16"),
            loss_scale=one_of(None, None, 64, "dynamic"),
            takes_aliases=flags,
        ),
        warmth=one_of(0, 1, 2),
    )
    def start(self, setup, warmth):
        self.begin(setup)
        if warmth:
            self.backward(0, ())
        if warmth > 1:
            self.step()

    def conclude(self):
        self.step()
        self.backward(1, ())
        self.add("read_gradients", "clone", ALL)
        self.step()

    @rule(seed=seeds, unused=absences)
    def backward(self, seed, unused):
        self.add("backward", seed, unused)

    @rule(seed=seeds, unused=absences)
    def backward_with_data_swapped(self, seed, unused):
        self.add("backward", seed, unused, True, "swapped")

    @rule(seed=seeds, unused=st.lists(absences, min_size=2, max_size=3))
    def accumulate(self, seed, unused):
        for number, absent in enumerate(unused, 1):
            self.add("backward", seed + number, absent, number == len(unused))

    @rule()
    def step(self):
        self.add("step")
        if "s" in self.setup.roles:
            self.add("step_side")

    @rule(seed=seeds, unused=absences)
    def train(self, seed, unused):
        self.zero_grad("optimizer", True)
        self.backward(seed, unused)
        self.step()

    @rule(owner=one_of("optimizer", "model"), set_to_none=flags)
    def zero_grad(self, owner, set_to_none):
        self.add("zero_grad", owner, set_to_none)

    @rule(seed=seeds, unused=absences)
    def overflow(self, seed, unused):
        self.zero_grad("model", True)
        self.add("backward", seed, unused, True, "overflow")
        self.add("step")
        self.zero_grad("model", True)

    @rule(seed=seeds, overflows=flags, clips=flags)
    def train_with_scaler(self, seed, overflows, clips):
        self.zero_grad("model", True)
        self.add("start_scaler")
        self.add("backward", seed, (), True, "scaler" + " overflow" * overflows)
        if clips:
            self.add("unscale")
        self.add("step_scaler")
        self.zero_grad("model", True)

    @rule(how=one_of(*EDITS), chosen=subsets)
    def edit_gradients(self, how, chosen):
        self.add("edit_gradients", how, chosen)

    @rule(seed=seeds, chosen=subsets)
    def assign(self, seed, chosen):
        self.add("assign", seed, chosen)

    @rule(
        seed=seeds, chosen=subsets, then=one_of("step", "backward", "norm", "value"), order=orders
    )
    def assign_differing(self, seed, chosen, then, order):
        """Until something averages them, each rank would read its own."""
        own = sum(1 << i for i, role in enumerate(self.setup.roles) if role in "tf")
        self.add("assign", seed, chosen & own, True)
        if then == "norm":
            self.clip_norm(1.0, order, None)
        elif then == "value":
            self.clip_value()
        elif then == "backward":
            self.backward(seed, ())
        self.step()

    @rule(how=one_of(*KEEPS), chosen=subsets, clears=flags)
    def keep(self, how, chosen, clears):
        self.add("keep", how, chosen)
        if clears:
            self.zero_grad("optimizer", True)

    @precondition(lambda self: any(step[0] == "keep" for step in self.steps))
    @rule(how=one_of("assign", "assign", "read", "edit", "add"))
    def use_kept(self, how):
        self.add("use_kept", how)

    @rule(chosen=subsets, reader=readers)
    def watch(self, chosen, reader):
        self.add("watch", chosen, self.rank(reader))

    @rule(rule=rules, keeps_old=flags, through_torch=flags)
    def hand_over(self, rule, keeps_old, through_torch):
        self.saved.clear()
        self.add("hand_over", rule, keeps_old, through_torch)


class EnginePrograms(Programs):
    """Gradients show between the last backward call of an update and its step."""

    micro_steps = 0
    has_backward = shows_gradients = False

    @initialize(
        setup=setups(
            "ttttfl", dtype=one_of("float32", "float32", "bfloat16"), accumulation=one_of(1, 2, 3)
        ),
        is_warm=flags,
    )
    def start(self, setup, is_warm):
        self.begin(setup)
        if is_warm:
            self.train(0, ())

    @property
    def is_between_updates(self):
        return not self.has_backward and self.micro_steps % self.setup.accumulation == 0

    @property
    def is_boundary(self):
        return (self.micro_steps + 1) % self.setup.accumulation == 0

    def visible(self, chosen):
        """DeepSpeed averages only the gradients of its optimizer's parameters."""
        late = [i for i, role in enumerate(self.setup.roles) if role == "l"]
        return chosen & ~sum(1 << i for i in late[len(late) - self.late :])

    def conclude(self):
        self.train(1, ())

    @rule(seed=seeds, unused=absences, syncs=flags)
    def backward(self, seed, unused, syncs, how="plain"):
        if self.has_backward:
            self.step()
        self.add("backward", seed, unused, syncs or self.is_boundary, how)
        self.has_backward, self.shows_gradients = True, self.is_boundary

    @rule(seed=seeds, unused=absences)
    def reach_boundary(self, seed, unused):
        self.backward(seed, unused, True)
        while not self.is_boundary:
            self.backward(seed + self.micro_steps % 3, unused, True)

    @precondition(lambda self: self.has_backward)
    @rule()
    def step(self):
        self.add("step")
        self.micro_steps += 1
        self.has_backward = self.shows_gradients = False

    @rule(seed=seeds, unused=absences)
    def train(self, seed, unused):
        self.reach_boundary(seed, unused)
        self.step()

    @rule(seed=seeds)
    def overflow(self, seed):
        self.backward(seed, (), True, "overflow")
        while not self.is_boundary:
            self.backward(seed, (), True)
        self.step()

    @rule(owner=one_of("engine", "model", "optimizer", "script's", "by hand"), set_to_none=flags)
    def zero_grad(self, owner, set_to_none):
        self.add("zero_grad", owner, set_to_none or owner in ("engine", "by hand"))
        self.shows_gradients = False

    @when_gradients_show
    @rule(how=one_of("scale", "divide", "zero", "decay", "tanh", "replace"), chosen=subsets)
    def edit_gradients(self, how, chosen):
        self.add("edit_gradients", how, self.visible(chosen))
