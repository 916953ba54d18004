"""`optimizer.state`, in torch's format, over state that is sharded."""

import sys
import weakref
from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import Any

import torch
import xxhash
from torch.distributed.tensor import DTensor, distribute_tensor

from shoal._compat.tensors import local_part
from shoal._native import native
from shoal.optim import _parameters
from shoal.optim._parameters import PackedMoment, Progress, describe

Entry = dict[str, Any]


class WholeState:
    """Reads and writes one parameter's state, in tensors of the parameter's shape."""

    def __init__(
        self,
        optimizer: Any,
        names_of: Callable[[int], list[str]],
        packed: tuple[str, ...],
        is_alone: bool,
        is_offloaded: bool,
    ) -> None:
        self.native, self.names_of, self._packed = optimizer, names_of, packed
        self._is_alone, self._is_offloaded = is_alone, is_offloaded

    def is_own(self, parameter: torch.Tensor) -> bool:
        """Whether this rank has the state of all the elements that it has."""
        return self._is_alone or isinstance(parameter, DTensor)

    def progress(self, index: int) -> Progress:
        return Progress(*self.native.progress(index))

    def is_view(self, parameter: torch.Tensor, name: str) -> bool:
        """Whether reading gives the state's own memory, and not a copy."""
        return name not in self._packed and self.is_own(parameter) and not self._is_offloaded

    def read(self, index: int, parameter: torch.Tensor, name: str) -> torch.Tensor:
        """Not collective."""
        local, slot = local_part(parameter), getattr(native.Slot, name)
        if self.is_view(parameter, name):
            flat = self.native.state_piece(index, slot, True)
        else:
            flat = self.native.read_state(index, slot, True).to(local.device)
        whole: torch.Tensor = flat.as_strided(local.shape, local.stride()).data
        if not isinstance(parameter, DTensor):
            return whole
        layout: dict[str, Any] = {"shape": parameter.shape, "stride": parameter.stride()}
        return DTensor.from_local(whole, parameter.device_mesh, parameter.placements, **layout)

    def check(self, index: int, parameter: torch.Tensor, entry: Mapping[str, Any]) -> None:
        names = self.names_of(index)
        given = [name for name in (*names, "master") if entry.get(name) is not None]
        for name in (*names, *given) if set(given) - {"master"} else given:
            if getattr(entry.get(name), "shape", None) != parameter.shape:
                raise ValueError(f"shoal: the state has no {name} that fits {describe(parameter)}")

    def write(self, index: int, parameter: torch.Tensor, entry: Mapping[str, Any]) -> None:
        """Takes this rank's piece of an entry that has been checked. The master is optional."""
        names, before = self.names_of(index), self.progress(index)
        has_moments = entry.get(names[0]) is not None
        has_master = "master" in entry and parameter.element_size() == 2
        for name in (*names, *["master"] * has_master):
            if entry.get(name) is not None or before.keeps(name):
                self._write_piece(index, parameter, name, entry.get(name))
        # Torch's SGD does not count its steps.
        steps = abs(int(entry.get("step", max(before.steps, has_moments))))
        self.native.set_progress(index, steps, has_moments)

    def _write_piece(self, index: int, parameter: torch.Tensor, name: str, whole: Any) -> None:
        first, last = self.native.piece(index)
        if isinstance(parameter, DTensor) and whole is not None and not isinstance(whole, DTensor):
            mesh, placements = parameter.device_mesh, parameter.placements
            whole = distribute_tensor(whole, mesh, placements, src_data_rank=None)
        if whole is None:
            piece = torch.zeros((), device="cpu")
        else:
            order = _parameters.dim_order(local_part(parameter))
            piece = local_part(whole).detach().permute(order).reshape(-1)[first:last]
        if name in self._packed:
            with PackedMoment(self.native, index, name, last - first).replacing() as flat:
                flat.copy_(piece)
        else:
            self.native.state_piece(index, getattr(native.Slot, name), True).copy_(piece)


class LiveState(MutableMapping[Any, Entry]):
    """A parameter's entry is fetched when it is first asked for, on that rank alone.

    Before the next step or save, entries that the program has changed replace the shards. After a
    step, those that it still holds are brought up to date, and the others are dropped.
    """

    def __init__(
        self,
        whole: WholeState,
        numbers: Mapping[torch.Tensor, int],
        shows_steps: bool,
        catch_up: Callable[[], None],
    ) -> None:
        self.whole, self._numbers = whole, numbers
        self._shows_steps, self._catch_up = shows_steps, catch_up
        self._open: dict[Any, Entry | None] = {}  # None for one that has been deleted.
        self._as_read: dict[torch.Tensor, bytes] = {}
        self._extras: dict[torch.Tensor, Entry] = {}  # The program's own keys.
        # The tensors that have been given out, and that are the state's own memory.
        self._views: dict[torch.Tensor, list[weakref.ref[torch.Tensor]]] = {}

    def __contains__(self, key: object) -> bool:
        if key in self._open:
            return self._open[key] is not None
        self._catch_up()
        index = self._numbers.get(key)  # type: ignore[call-overload]
        return key in self._extras or (index is not None and self.whole.progress(index).has_moments)

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key in {**self._numbers, **self._open} if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"<the sharded state of {len(self)} parameters>"

    def __getitem__(self, key: Any) -> Entry:
        """Makes an empty entry where there is none, as torch's defaultdict does."""
        if key not in self._open and key in self._numbers:
            self._open[key] = self.peek(key)
            self._as_read[key] = self._digest(key)
        elif self._open.get(key) is None:
            self._open[key] = {}
        return self._open[key]  # type: ignore[return-value]

    def get(self, key: Any, default: Any = None) -> Any:
        return self[key] if key in self else default

    def pop(self, key: Any, *default: Any) -> Any:
        return super().pop(key) if key in self else {}.pop(key, *default)

    def setdefault(self, key: Any, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def __setitem__(self, key: Any, entry: Entry) -> None:
        self._extras.pop(key, None)
        self._open[key] = entry

    def __delitem__(self, key: Any) -> None:
        if key not in self:
            raise KeyError(key)
        self._extras.pop(key, None)
        self._open[key] = None

    def clear(self) -> None:
        for key in self:
            del self[key]

    def peek(self, parameter: torch.Tensor) -> Entry:
        """The entry as it stands, in a dict of its own whose changes do not count."""
        if parameter in self._open:
            return dict(self._open[parameter] or {})
        return self._extras.get(parameter, {}) | self._read(parameter)

    def _read(self, parameter: torch.Tensor) -> Entry:
        self._catch_up()
        index = self._numbers[parameter]
        steps, has_moments = self.whole.progress(index)
        if not has_moments:
            return {}
        entry = {"step": torch.tensor(float(steps), device="cpu")} if self._shows_steps else {}
        views = [view for view in self._views.get(parameter, ()) if view() is not None]
        for name in self.whole.names_of(index):
            entry[name] = self.whole.read(index, parameter, name)
            if self.whole.is_view(parameter, name):
                views.append(weakref.ref(entry[name]))
        self._views[parameter] = views
        return entry

    @torch.no_grad()
    def _leave_behind(self, parameter: torch.Tensor, entry: Entry) -> None:
        """Views that `entry` no longer has keep their values, as torch's old tensors would."""
        tensors = (it for it in entry.values() if isinstance(it, torch.Tensor))
        staying = {local_part(tensor).data_ptr() for tensor in tensors}
        for reference in self._views.pop(parameter, ()):
            if (view := reference()) is None:
                continue
            local = local_part(view)
            if local.data_ptr() in staying:
                self._views.setdefault(parameter, []).append(reference)
            else:
                local.data = local.clone()

    def _own_keys(self, parameter: torch.Tensor) -> list[str]:
        return ["step"] * self._shows_steps + self.whole.names_of(self._numbers[parameter])

    def _digest(self, parameter: torch.Tensor) -> bytes:
        """Of what would be written."""
        entry, facts = self._open[parameter] or {}, []
        for name in self._own_keys(parameter):
            value = entry.get(name)
            is_tensor = isinstance(value, torch.Tensor)
            facts.append(native.digest_of(local_part(value)) if is_tensor else value)  # type: ignore[arg-type]
        return repr(facts).encode()

    def flush(self) -> None:
        """Collective if there are edits, which must be the same on all ranks."""
        digests = {key: self._digest(key) for key in self._open if key in self._numbers}
        edited = [key for key, digest in digests.items() if digest != self._as_read.get(key)]
        if not edited:
            return
        self._catch_up()
        edited.sort(key=self._numbers.__getitem__)
        shared = [it for it in edited if not self.whole.is_own(it)]
        facts = b"".join(b"%d%b" % (self._numbers[it], digests[it]) for it in shared)
        self.whole.native.agree_on_state(xxhash.xxh3_64_intdigest(facts))
        for key in edited:
            self.whole.check(self._numbers[key], key, self._open[key] or {})
        for key in edited:
            self._leave_behind(key, self._open[key] or {})
        for key in edited:
            self.whole.write(self._numbers[key], key, self._open[key] or {})
            self._as_read[key] = digests[key]
        self.whole.native.agree_on_state(0)  # No rank may read a peer's shard until it is written.

    @torch.no_grad()
    def refresh(self) -> None:
        """For when the shards have changed."""
        for parameter in [key for key in self._open if key in self._numbers]:
            keys, entry = self._own_keys(parameter), self._open.pop(parameter)
            self._as_read.pop(parameter, None)
            if entry is None:
                continue
            # `entry` and the argument are two references.
            if sys.getrefcount(entry) > 2 or any(
                self._is_held(parameter, entry, it) for it in keys
            ):
                for name, value in self._read(parameter).items():
                    old = entry.get(name)
                    entry[name] = old.copy_(value) if isinstance(old, torch.Tensor) else value
                self._open[parameter] = entry
                self._as_read[parameter] = self._digest(parameter)
            else:
                self._extras[parameter] = {key: it for key, it in entry.items() if key not in keys}
                if not self._extras[parameter]:
                    del self._extras[parameter]

    def load(self, entries: Mapping[torch.Tensor, Entry]) -> None:
        """Collective. Raises ValueError before it changes anything, if an entry does not fit."""
        for parameter, entry in entries.items():
            self.whole.check(self._numbers[parameter], parameter, entry)
            first = self.whole.names_of(self._numbers[parameter])[0]
            is_of_a_rule = "step" in entry or entry.get("momentum_buffer") is not None
            if is_of_a_rule and entry.keys() - {"step", "master"} and first not in entry:
                raise ValueError(f"shoal: the state has no {first} for {describe(parameter)}")
        self.forget()
        self._catch_up()
        for parameter, entry in entries.items():
            self._open[parameter] = {"master": None} | entry
        self.flush()
        self.forget()
        for parameter, entry in entries.items():
            own = ["step", "master", *self._own_keys(parameter)]
            if extras := {key: value for key, value in entry.items() if key not in own}:
                self._extras[parameter] = extras

    def forget(self) -> None:
        """For when the shards have been replaced, which in torch leaves the old entries behind."""
        self._open.clear()
        for parameter in list(self._views):
            self._leave_behind(parameter, {})
        self._as_read.clear()
        self._extras.clear()

    def _is_held(self, parameter: torch.Tensor, entry: Entry, key: str) -> bool:
        """A view stays up to date by itself."""
        is_copy = key == "step" or not self.whole.is_view(parameter, key)
        if not is_copy or not isinstance(entry.get(key), torch.Tensor):
            return False
        return sys.getrefcount(entry[key]) > 2 or native.storage_users(local_part(entry[key])) > 1
