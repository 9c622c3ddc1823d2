"""The file of measurements. It is rewritten whole after each one, so a stopped run loses nothing."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

FORMAT = 1
ORDERS = ("forward", "gradients", "second")
START_UPS = ("cold", "warm")
OK, IMPRECISE, WRONG, NOT_RUN, MISSING = "ok", "imprecise", "wrong", "not run", "missing"
REFUSED, FAILED, CRASHED = "refused", "failed", "crashed"
OUT_OF_MEMORY, TIMED_OUT, TOO_SLOW = "out of memory", "timed out", "too slow"
SETBACKS = (IMPRECISE, WRONG, REFUSED, FAILED, CRASHED, OUT_OF_MEMORY, TIMED_OUT, TOO_SLOW)
COMPARABLE = {OK, IMPRECISE}
"""The outcomes whose times are compared with others."""

Record = dict[str, Any]
"""Has `case`, `dtype`, `variant`, `batch`, `measure` and `status`; then the figures, or a `note` on their absence."""


def key(record: Record) -> tuple[Any, ...]:
    return tuple(record[name] for name in ("case", "dtype", "variant", "batch", "measure"))


@dataclass
class Results:
    path: Path
    machine: dict[str, Any] = field(default_factory=dict)
    commands: list[str] = field(default_factory=list)
    records: dict[tuple[Any, ...], Record] = field(default_factory=dict)

    @classmethod
    def load(cls, path: Path) -> Results:
        if not path.exists():
            return cls(path)
        try:
            saved = json.loads(path.read_bytes())
            if saved["format"] != FORMAT:
                raise ValueError(f"its format is {saved['format']!r}, not {FORMAT}")
            return cls(path, saved["machine"], saved["commands"], {key(r): r for r in saved["records"]})
        except (ValueError, KeyError, TypeError) as error:
            raise ValueError(f"{path} is not a file of benchmark results: {error}") from error

    def resume(self, machine: dict[str, Any], command: str) -> None:
        self.machine = self.machine or machine
        if self.machine["name"] != machine["name"]:
            raise ValueError(f"{self.path} is from {self.machine['name']}, but this is {machine['name']}")
        self.commands += [command] * (command not in self.commands)

    def add(self, records: list[Record]) -> None:
        self.records.update((key(record), record) for record in records)
        head = json.dumps({"format": FORMAT, "machine": self.machine, "commands": self.commands})
        lines = ",\n".join(map(json.dumps, self.records.values()))  # a line each, for readable diffs
        draft = self.path.with_suffix(".tmp")
        draft.write_text(f'{head[:-1]}, "records": [\n{lines}\n]}}\n')
        draft.replace(self.path)

    def saved(self, record: Record) -> Record:
        """What is known of this measurement, or else the record itself."""
        return self.records.get(key(record), record)
