"""Checks a config against the rules of its keys, and finds all of its faults at once."""

import difflib
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from shoal._document import Document, Section, quote
from shoal.engine._keys import (
    KEPT_IN_FLOAT32,
    KEYS,
    NULLABLE,
    TYPES,
    Missing,
    Rule,
    Rules,
    Setting,
    Tuning,
)
from shoal.engine._spellings import LENIENT_SECTIONS

_MOST_LINES = 20

# hjson takes curly quotes and no-break spaces for part of a key, which would then have no effect.
_STRAY = re.compile(r"[\s\"'`\u2018-\u201f\u200b\ufeff]")


class Findings:
    """Messages about places in a document. Only the first few are ever worded."""

    def __init__(self, document: Document) -> None:
        self._document = document
        self._lines: list[str] = []
        self.count = 0

    def add(self, offset: int | None, text: Callable[[], str] | str) -> None:
        self.count += 1
        if self.count <= _MOST_LINES:
            worded = text if isinstance(text, str) else text()
            self._lines.append(f"{self._document.place(offset)}: {worded}")

    def lines(self) -> list[str]:
        more = self.count - len(self._lines)
        return [*self._lines, f"and {more} more"] if more else self._lines


class Check:
    """`auto` has values for the keys that say "auto". Keys are paths, such as "fp16.enabled"."""

    def __init__(self, document: Document, auto: Mapping[str, Any]) -> None:
        self._auto = auto
        self.values: dict[str, Any] = {}
        self.unresolved: list[str] = []
        self.ignored: list[str] = []
        self.faults, self.unknown = Findings(document), Findings(document)

        root = document.root
        self._renew(root)
        self._rules = {**KEYS, **{name: self._rules_of_type(root, name) for name in TYPES}}
        self._section(root, self._rules, "")

    def _renew(self, root: Section) -> None:
        """Rewrites the spellings of old versions."""
        if "bfloat16" in root:
            offset = root.offsets.get("bfloat16")
            if "bf16" in root:
                self.faults.add(offset, '"bfloat16" is the old name of "bf16"; give only one')
            elif offset is not None:
                root.offsets["bf16"] = offset
            root.setdefault("bf16", root.pop("bfloat16"))
        if isinstance(enabled := root.get("zero_optimization"), bool):
            root["zero_optimization"] = Section()
            root["zero_optimization"]["stage"] = int(enabled)

    def _rules_of_type(self, root: Section, name: str) -> Rules:
        """The rules of the optimizer's or the scheduler's section."""
        rules, section = KEYS[name], root.get(name)
        assert isinstance(rules, Mapping)
        if not isinstance(section, Section) or not section:
            return rules
        given, offset = section.get("type"), section.offsets.get("type", root.offsets.get(name))
        kind = next((kind for kind in TYPES[name] if kind.lower() == str(given).lower()), None)
        if kind is None:
            if "type" not in section:
                self.faults.add(offset, f'"{name}" has no "type"')
            elif isinstance(given, str):
                hint = _suggestion(given, {kind: kind for kind in TYPES[name]})
                self.faults.add(offset, f'"{name}.type" is {quote(given)}, which is unknown{hint}')
            return {**rules, "params": Tuning()}
        section["type"], params = kind, TYPES[name][kind]
        if isinstance(params, Missing):
            return {**rules, "type": params, "params": Tuning()}
        return {**rules, "params": params}

    def _section(self, section: Section, rules: Rules, prefix: str) -> None:
        for name in section:
            key, rule = prefix + name, rules.get(name)
            if rule is None:
                self._unknown_key(key, name, section.offsets.get(name))
            elif section[name] is not None or (isinstance(rule, Setting) and key not in NULLABLE):
                self._value(section, name, rule, key)

    def _unknown_key(self, key: str, name: str, offset: int | None) -> None:
        if _STRAY.search(name):
            self.faults.add(offset, f"the key {quote(key)} has a stray quotation mark or space")
            return

        def text() -> str:
            # A key of the same section goes last, so that it wins over its namesakes.
            section = key.removesuffix(name)
            paths = sorted(_paths(self._rules), key=lambda path: path[0] == section)
            hint = _suggestion(name, {last: first + last for first, last in paths})
            return f"the key {quote(key)} is unknown, and has no effect{hint}"

        self.unknown.add(offset, text)

    def _value(self, section: Section, name: str, rule: Rule, key: str) -> None:
        value, offset = section[name], section.offsets.get(name)
        if isinstance(rule, Tuning):
            self.ignored.append(key)
        elif isinstance(rule, Missing):
            if rule.is_off(value) and rule.is_setting_otherwise:
                self.values[key] = value
            elif rule.is_off(value):
                self.ignored.append(key)
            else:
                what = f'"{key}"' if isinstance(value, dict) else f'"{key}": {quote(value)}'
                self.faults.add(offset, f"{what} is refused: Shoal does not do {rule.feature}")
        elif isinstance(rule, Setting):
            if isinstance(value, str) and value == "auto" and key != KEPT_IN_FLOAT32:
                if key not in self._auto:
                    self.unresolved.append(key)
                    return
                value = self._auto[key]
                value = section[name] = list(value) if isinstance(value, tuple) else value
            meant = rule.respell(value) if key.startswith(LENIENT_SECTIONS) else value
            if rule.accepts(meant):
                self.values[key] = rule.convert(meant)
            else:
                self.faults.add(offset, f'"{key}" must be {rule.expected}, not {_shown(value)}')
        elif isinstance(value, Section):
            self._section(value, rule, f"{key}.")
        else:
            self.faults.add(offset, f'"{key}" must be an object of keys, not {_shown(value)}')


def _shown(value: object) -> str:
    return f"the text {quote(value)}" if isinstance(value, str) else quote(value)


def _paths(rules: Rules, prefix: str = "") -> Iterator[tuple[str, str]]:
    for name, rule in rules.items():
        yield prefix, name
        if isinstance(rule, Mapping):
            yield from _paths(rule, f"{prefix}{name}.")


def _suggestion(given: str, meanings: Mapping[str, str]) -> str:
    lowered = {name.lower(): meaning for name, meaning in meanings.items()}
    matches = difflib.get_close_matches(given[:100].lower(), lowered, 1, 0.7)
    return "".join(f'; did you mean "{lowered[match]}"?' for match in matches)
