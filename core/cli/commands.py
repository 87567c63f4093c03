"""What the command does and prints, and its exit codes."""

import argparse
import contextlib
import json
import os
import sys
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import attrs
import torch
from torch import nn

from core._files import require_writable
from core.cli.arguments import parse
from core.cli.loading import built
from core.cli.quantizing import quantized
from core.errors import ConfigError, CoreError, TraceError, UnsupportedError, VerificationError
from core.workflow.check import check
from core.workflow.export import export
from core.workflow.load_checkpoint import load_checkpoint
from core.workflow.targets import in_installed_case, manager_for, targets

OK, REFUSED, MISTAKE, MISMATCH, INTERRUPTED = 0, 1, 2, 3, 130
# By a part of the library's remedy: what it means here. Each is a mistake in the call.
_SHAPE_REMEDY = "Pass `--input-shape` once for each input, with its batch dimension, as 1,3,32,32."
_REMEDIES = {
    "Pass `example=`": _SHAPE_REMEDY,
    "Pass an `example`": _SHAPE_REMEDY,
    "a tuple of arguments": _SHAPE_REMEDY,
    "`prefix=": "Choose one with `--prefix`.",
    "core.calibrate": "Name the checkpoint of the trained or calibrated model, right after the factory.",
}


class Outcome(NamedTuple):
    code: int
    text: str
    fields: dict[str, Any]


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = sys.argv[1:] if arguments is None else arguments
    as_json = "--json" in arguments
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("default", UserWarning)
        try:
            given = parse(arguments)
            with contextlib.redirect_stdout(sys.stderr):  # what the model prints is no part of the answer
                commands = {"targets": _targets, "check": _check, "export": _export, "quantize": _quantize}
                outcome = commands[given.command](given)
        except CoreError as error:
            outcome = _failure(error)
        except KeyboardInterrupt:
            return INTERRUPTED
    messages = [str(each.message) for each in caught if issubclass(each.category, UserWarning)]
    if as_json:
        print(json.dumps({"ok": outcome.code == OK, **outcome.fields, "warnings": messages}))
        return outcome.code
    for message in messages:
        print(f"warning: {message}", file=sys.stderr)
    print(outcome.text, file=sys.stderr if "error" in outcome.fields else sys.stdout)
    return outcome.code


def _failure(error: CoreError) -> Outcome:
    if remedy := next((ours for theirs, ours in _REMEDIES.items() if theirs in error.remedy), None):
        error = ConfigError(error.cause, remedy, error.layer)
    is_refusal = isinstance(error, UnsupportedError | TraceError)
    code = MISMATCH if isinstance(error, VerificationError) else REFUSED if is_refusal else MISTAKE
    fields = {"type": type(error).__name__, "layer": error.layer, "cause": error.cause, "remedy": error.remedy}
    return Outcome(code, f"error: {error}", {"error": fields})


def _targets(given: argparse.Namespace) -> Outcome:
    found = {name: (manager.__doc__ or "").partition("\n")[0] for name, manager in targets().items()}
    lines = [f"{name:{max(map(len, found))}}  {description}" for name, description in found.items()]
    return Outcome(OK, "\n".join(lines) or "No target is installed.", {"targets": found})


def _check(given: argparse.Namespace) -> Outcome:
    report = check(_model(given), given.target, _example(given), **dict(given.option))
    problems = [attrs.asdict(problem) for problem in report.problems]
    return Outcome(OK if report.ok else REFUSED, str(report), {"target": given.target, "problems": problems})


def _export(given: argparse.Namespace) -> Outcome:
    output = require_writable(given.output)
    if given.checkpoint is not None and output == Path(os.path.realpath(os.path.expanduser(given.checkpoint))):
        raise ConfigError("the file would replace the checkpoint.", "Choose another `--output`.", str(given.output))
    artifact = export(_model(given), given.target, _example(given), given.output, **dict(given.option))
    report, match = artifact.report, artifact.verification
    assert match is not None
    fields = {
        "target": given.target,
        "path": str(given.output),
        "problems": [attrs.asdict(problem) for problem in report.problems],
        "verification": {
            name: getattr(match, name)
            for name in ("exact", "executor", "samples", "max_difference", "relative_difference")
        },
    }
    return Outcome(OK, f"{report}\n" * bool(report.problems) + f"Wrote {given.output}. {match}", fields)


def _quantize(given: argparse.Namespace) -> Outcome:
    return Outcome(OK, *quantized(given))


def _model(given: argparse.Namespace) -> nn.Module:
    given.target = in_installed_case(given.target)
    manager_for(given.target)  # a misspelt name should not wait for the model
    model = built(given.factory)
    if given.checkpoint is not None:
        load_checkpoint(model, given.checkpoint, prefix=given.prefix)
    return model


def _example(given: argparse.Namespace) -> Any:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.rand(shape, generator=generator) * 2 - 1 for shape in given.input_shape) or None
