"""What `core.check` finds."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Literal

import attrs

from core._tables import as_text
from core.errors import UnsupportedError, some_of

_FEW = 3


@attrs.frozen
class Problem:
    """An `error` stops the export. After a `warning` the file is right, but slower or less general than it could be."""

    layer: str
    message: str
    remedy: str
    severity: Literal["error", "warning"] = "error"


def _errors_first(problems: Iterable[Problem]) -> tuple[Problem, ...]:
    return tuple(sorted(dict.fromkeys(problems), key=lambda problem: problem.severity))


@attrs.frozen(repr=False)
class Report:
    """Every problem that a target has with a model, errors first. Prints as a table."""

    target: str
    problems: tuple[Problem, ...] = attrs.field(converter=_errors_first)

    @property
    def ok(self) -> bool:
        """Whether there is no error. There may be warnings."""
        return all(problem.severity != "error" for problem in self.problems)

    def __bool__(self) -> bool:
        return self.ok

    def __repr__(self) -> str:
        errors = sum(problem.severity == "error" for problem in self.problems)
        heading = f"Target '{self.target}': {_count(errors, 'error')}, {_count(len(self.problems) - errors, 'warning')}"
        if not self.problems:
            return heading
        rows: dict[tuple[str, ...], list[Problem]] = {}
        for each in self.problems:  # warnings that differ only in names and figures have one cause
            cause = each.message if each.severity == "error" else re.sub(r"`[^`]*`|[\d.]+", "", each.message)
            rows.setdefault((each.severity, cause, each.remedy), []).append(each)
        cells = [(_layers(alike), alike[0].severity, alike[0].message, alike[0].remedy) for alike in rows.values()]
        return f"{heading}\n{as_text(('Layer', 'Severity', 'Problem', 'Remedy'), cells, lines=True)}"


def raise_errors(report: Report) -> None:
    """Raises the first error, and lists the others with it."""
    errors = [problem for problem in report.problems if problem.severity == "error"]
    if errors:
        first, *others = errors
        counts, names = Counter((x.message, x.remedy) for x in others), dict[tuple[str, str, str], list[str]]()
        for x in others:  # many alike share their lines
            names.setdefault((x.message, x.remedy, x.layer * (counts[x.message, x.remedy] <= _FEW)), []).append(x.layer)
        also = "".join(f"\nAlso {', '.join(x)}: {cause}\nRemedy: {remedy}" for (cause, remedy, _), x in names.items())
        raise UnsupportedError(first.message, first.remedy + also, first.layer)


def _layers(alike: list[Problem]) -> str:
    """Every layer that has an error, since each must be changed."""
    names = [problem.layer for problem in alike]
    return "\n".join(names) if alike[0].severity == "error" else some_of(names)


def _count(number: int, noun: str) -> str:
    return f"{number} {noun}{'' if number == 1 else 's'}"
