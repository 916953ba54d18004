"""Finds the parts of a model that can be split, without guessing.

A *block* is some linear layers that are split by their outputs (its columns), work that treats each
head or each feature alone, and one linear layer that is split by its inputs (its row).
"""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from shoal._compat.modules import forward_hooks

HEAD_COUNTS = ("num_heads", "num_attention_heads", "n_heads", "n_head")
_HEAD_SIZES = ("v_head_dim", "head_dim", "head_size", "attention_head_size", "key_value_proj_dim")
_KEYS_AND_VALUES = {"k_proj", "v_proj", "k", "v", "key", "value", "wk", "wv"}

# Injection policies for the families that Transformers has no plan for.
_FAMILIES = {
    "GPT2Block": ("c_proj",),
    "GPTNeoBlock": ("out_proj", "c_proj"),
    "BertLayer": ("output.dense",),
    "T5Block": ("o", "wo"),
}
# Styles of a Transformers plan. The first two are right wherever a linear layer stands.
GATHERED, SLICED = "colwise_gather_output", "rowwise_split_input"
_NEEDS_NOTHING = {"replicated_with_grad_allreduce", "mla_kv_a_proj", "embedding_rowwise"}


class _UnknownLayoutError(Exception):
    pass


@dataclass
class Block:
    owner: str  # The parent of the columns.
    columns: list[str]
    row: str
    heads: int = 0  # 0 for an MLP.
    group_size: int = 1  # Query heads for each key/value head.
    key_values: list[str] = field(default_factory=list)  # Columns with fewer heads.
    stacks: bool = False  # Whether a column holds all queries, then all keys, then all values.
    counts_heads: bool = False  # Whether the owner must be told how many heads it has left.


@dataclass
class Survey:
    blocks: list[Block] = field(default_factory=list)
    alone: dict[str, str] = field(default_factory=dict)  # Layers that are GATHERED or SLICED.
    unknown: dict[str, str] = field(default_factory=dict)  # Modules that stay whole, and why.


def has_hooks(module: nn.Module) -> bool:
    return "forward" in vars(module) or has_users_hook(module)


def has_users_hook(module: nn.Module) -> bool:
    """Transformers' own hooks only record outputs that a call asks for, and ours only check."""
    homes = (getattr(hook, "__module__", None) or "" for hook in forward_hooks(module))
    return any(not it.startswith(("transformers.", "shoal.inference.")) for it in homes)


def is_plain(module: nn.Module | None, kinds: tuple[type, ...] = (nn.Linear, Conv1D)) -> bool:
    return module is not None and type(module) in kinds and not has_hooks(module)


def shape_of(layer: Any) -> tuple[int, int]:
    """Its outputs and inputs."""
    first, second = layer.weight.shape
    return (second, first) if isinstance(layer, Conv1D) else (first, second)


def survey(model: nn.Module, policy: Mapping[type, Any]) -> Survey:
    result = Survey()
    modules = dict(model.named_modules())
    styles = _styles_of(model, modules)
    candidates = [(block, "plan") for block in _planned(styles, modules, result)]
    for name, rows, origin in _policies(modules, policy):
        for block in _by_policy(name, modules[name], rows):
            if block.row not in styles:
                candidates.append((block, origin))

    taken = {name for block, _ in candidates for name in (*block.columns, block.row)}
    for block, origin in candidates:
        try:
            _understand(block, origin, modules)
            if origin != "family":
                _check_rest_of_owner(block, modules, taken)
            result.blocks.append(block)
        except _UnknownLayoutError as error:
            result.unknown[block.owner] = str(error)

    # Attention layers may pass keys or biases to each other, so all are split or none.
    if any(_number(modules[name], *HEAD_COUNTS, *_HEAD_SIZES) for name in result.unknown):
        for block in result.blocks:
            if block.heads:
                result.unknown.setdefault(block.owner, "other attention layers are whole")
        result.blocks = [block for block in result.blocks if not block.heads]
    return result


def _parent(name: str) -> str:
    return name.rpartition(".")[0]


def _number(module: nn.Module, *names: str) -> int:
    return next((it for name in names if type(it := getattr(module, name, None)) is int), 0)


def _styles_of(model: nn.Module, modules: dict[str, nn.Module]) -> dict[str, str]:
    plan = getattr(model, "tp_plan", None) or {}
    names = [*modules, *dict(model.named_parameters())]
    styles = {it: plan.get(it) or plan.get(re.sub(r"(?<=\.)\d+(?=\.|$)", "*", it)) for it in names}
    return {name: style for name, style in styles.items() if style and style not in _NEEDS_NOTHING}


def _planned(
    styles: dict[str, str], modules: dict[str, nn.Module], result: Survey
) -> Iterator[Block]:
    owners: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for name, style in styles.items():
        if style in (GATHERED, SLICED) and is_plain(modules.get(name)):
            result.alone[name] = style
        else:
            owners[_parent(name)][style].append(name)
    for owner, members in owners.items():
        if set(members) == {"colwise", "rowwise"} and len(members["rowwise"]) == 1:
            yield Block(owner, members["colwise"], members["rowwise"][0])
        else:
            result.unknown[owner] = f"its plan is {', '.join(sorted(members))}"


def _policies(
    modules: dict[str, nn.Module], policy: Mapping[type, Any]
) -> Iterator[tuple[str, tuple[str, ...], str]]:
    for kind in policy:
        if not any(isinstance(module, kind) for module in modules.values()):
            raise ValueError(
                f"shoal: injection_policy names {kind.__name__}, which the model lacks"
            )
    for name, module in modules.items():
        kind = type(module)
        if kind.__name__ in _FAMILIES and kind.__module__.startswith("transformers.models."):
            yield name, _FAMILIES[kind.__name__], "family"
        elif kinds := [it for it in policy if isinstance(module, it)]:
            rows = policy[kinds[0]]
            rows = (rows,) if isinstance(rows, str) else rows
            if not isinstance(rows, tuple | list) or not all(isinstance(it, str) for it in rows):
                raise ValueError(
                    f"shoal: the injection_policy of {kind.__name__} must be the names of the last "
                    "linear layers of its attention and its MLP"
                )
            inside = [f".{it}" for it, _ in module.named_modules()]
            if not any(it.endswith(f".{row.strip('.')}") for it in inside for row in rows):
                raise ValueError(f"shoal: injection_policy: {kind.__name__} has none of {rows}")
            yield name, tuple(row.strip(".") for row in rows), "policy"


def _by_policy(name: str, layer: nn.Module, rows: tuple[str, ...]) -> Iterator[Block]:
    """A row's columns are the linear layers that were made since the last row."""
    columns: list[str] = []
    for inner, module in layer.named_modules(prefix=name):
        if any(f".{inner}".endswith(f".{row}") for row in rows):
            yield Block(_parent(columns[0] if columns else inner), columns, inner)
            columns = []
        elif isinstance(module, nn.Linear | Conv1D):
            columns.append(inner)


def _understand(block: Block, origin: str, modules: dict[str, nn.Module]) -> None:
    if not all(is_plain(modules.get(name)) for name in (*block.columns, block.row)):
        raise _UnknownLayoutError("its linear layers are not plain nn.Linear without hooks")
    if {_parent(name) for name in block.columns} != {block.owner}:
        raise _UnknownLayoutError(f"it is unclear which layers feed {block.row.split('.')[-1]}")
    owner = modules[block.owner]
    if getattr(owner, "activation_sparsity", 0):
        # Gemma 3n's plan splits these, though their cutoff comes from the mean of all features.
        raise _UnknownLayoutError("its activation sparsity depends on all its features")
    inner = shape_of(modules[block.row])[1]
    widths = {name: shape_of(modules[name])[0] for name in block.columns}
    size = _number(owner, *_HEAD_SIZES)
    heads = inner // size if size else _number(owner, *HEAD_COUNTS)
    # A layer with no inner modules has the attention's numbers, also when this is its MLP.
    linears = sum(isinstance(child, nn.Linear | Conv1D) for child in owner.children())
    is_flat = origin == "policy" and linears > len(widths) + 3
    is_attention = (heads and not is_flat) or "attention" in type(owner).__name__.lower()
    if not is_attention and len(widths) <= 2 and set(widths.values()) == {inner}:
        return
    if not heads or inner % heads:
        raise _UnknownLayoutError("it is no known kind of attention or MLP")

    block.heads = heads
    block.group_size = _number(owner, "num_key_value_groups") or 1
    block.stacks = origin == "family" and isinstance(modules[block.row], Conv1D)
    block.counts_heads = origin != "plan"
    if block.group_size > 1:
        block.key_values = [name for name in widths if name.split(".")[-1] in _KEYS_AND_VALUES]
    shared = {widths.pop(name) for name in block.key_values}
    if origin == "plan":
        # Transformers cuts a column into equal runs, so it must be ordered by head, even if fused.
        is_known = all(width % heads == 0 and width >= inner for width in widths.values())
        is_known &= all(width * block.group_size % heads == 0 for width in shared)
        is_known &= block.group_size == 1 or bool(shared) or set(widths.values()) == {inner}
    else:
        is_known = len(block.columns) == 3 and set(widths.values()) == {inner}
        is_known = block.stacks or (is_known and shared <= {inner // block.group_size})
    if not is_known or heads % block.group_size:
        raise _UnknownLayoutError("the order of its fused queries, keys and values is not known")


def _check_rest_of_owner(block: Block, modules: dict[str, nn.Module], taken: set[str]) -> None:
    """Anything else that has a value for each head or feature would have to be split too."""
    owner = modules[block.owner]
    inner = shape_of(modules[block.row])[1]
    counts = {block.heads, block.heads // block.group_size} - {0, 1}
    widths = {shape_of(modules[name])[0] for name in block.columns} | {inner} | counts
    for name, tensor in owner.named_parameters(prefix=block.owner):
        home = modules[_parent(name)]
        sizes = tensor.shape[:1] if isinstance(home, nn.Linear) else tensor.shape
        is_for_one_head = block.heads and tuple(sizes) == (inner // block.heads,)
        if _parent(name) not in taken and not is_for_one_head and widths & set(sizes):
            raise _UnknownLayoutError(f"it also has {name.removeprefix(block.owner + '.')}")
    for name, buffer in owner.named_buffers(recurse=False):
        if counts & set(buffer.shape):
            raise _UnknownLayoutError(f"it also has {name}")
