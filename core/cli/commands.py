"""The command's arguments, what it prints, and its exit codes."""

import argparse
import contextlib
import json
import math
import sys
import warnings
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import attrs
import torch
from torch import nn

from core._files import require_writable
from core.cli.loading import built
from core.errors import ConfigError, CoreError, TraceError, UnsupportedError, VerificationError
from core.workflow.check import check
from core.workflow.export import export
from core.workflow.load_checkpoint import load_checkpoint
from core.workflow.targets import manager_for, targets

OK, REFUSED, MISTAKE, MISMATCH, INTERRUPTED = 0, 1, 2, 3, 130
_CODES = "exit codes: 0 done, 1 the target cannot run the model, 2 a mistake in the call, 3 verification failed"
_RESERVED = {"model", "target", "example", "path", "verify", "cls", "self"}
# By a part of the library's remedy: what it means here. Each is a mistake in the call.
_SHAPE_REMEDY = "Pass `--input-shape` once for each input, with its batch dimension, as 1,3,32,32."
_REMEDIES = {
    "Pass `example=`": _SHAPE_REMEDY,
    "Pass an `example`": _SHAPE_REMEDY,
    "a tuple of arguments": _SHAPE_REMEDY,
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
            given = _parser().parse_args(arguments)
            with contextlib.redirect_stdout(sys.stderr):  # what the model prints is no part of the answer
                outcome: Outcome = given.command(given)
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
    require_writable(given.output)
    if given.checkpoint is not None and given.output.resolve() == given.checkpoint.resolve():
        raise ConfigError("the file would replace the checkpoint.", "Choose another `--output`.", str(given.output))
    artifact = export(_model(given), given.target, _example(given), given.output, **dict(given.option))
    report, match = artifact.report, artifact.verification
    assert match is not None
    fields = {
        "target": given.target,
        "path": str(given.output),
        "problems": [attrs.asdict(problem) for problem in report.problems],
        "verification": {name: getattr(match, name) for name in ("exact", "executor", "samples", "max_difference")},
    }
    return Outcome(OK, f"{report}\n" * bool(report.problems) + f"Wrote {given.output}. {match}", fields)


def _model(given: argparse.Namespace) -> nn.Module:
    manager_for(given.target)  # a misspelt name should not wait for the model
    model = built(given.factory)
    if given.checkpoint is not None:
        load_checkpoint(model, given.checkpoint)
    return model


def _example(given: argparse.Namespace) -> Any:
    generator = torch.Generator().manual_seed(0)
    return tuple(torch.rand(shape, generator=generator) * 2 - 1 for shape in given.input_shape) or None


def _shape(text: str) -> tuple[int, ...]:
    sizes = text.replace("x", ",").split(",")
    if not all(size.strip().isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text!r} is no shape, such as 1,3,32,32")
    if math.prod(map(int, sizes)) > 1 << 30:
        raise argparse.ArgumentTypeError(f"{text!r} is too large for an example")
    return tuple(map(int, sizes))


def _option(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals or name in _RESERVED:
        raise argparse.ArgumentTypeError(f"{text!r} is no option of a target, such as dynamic_batch=false")
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise ConfigError(f"{message}.", f"See `{self.prog} --help`.")


def _parser() -> argparse.ArgumentParser:
    parser = _Parser("core-quant", description="Checks and exports quantized PyTorch models.", epilog=_CODES)
    parser.add_argument("--version", action="version", version=metadata.version("core-quant"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, command, purpose in (
        ("targets", _targets, "list the installed targets"),
        ("check", _check, "say what a target would refuse, before any training"),
        ("export", _export, "write a target's file, and verify it"),
    ):
        each = commands.add_parser(name, help=purpose, description=purpose, epilog=_CODES, allow_abbrev=False)
        each.set_defaults(command=command)
        each.add_argument("--json", action="store_true", help="print one JSON object, for an error too")
        if command is _targets:
            continue
        each.add_argument("factory", help="package.module:function, which gives the model")
        each.add_argument("checkpoint", nargs="?", type=Path, help="a state_dict from torch.save, or .safetensors")
        each.add_argument("-t", "--target", required=True)
        repeated: dict[str, Any] = {"action": "append", "default": []}
        each.add_argument("--input-shape", type=_shape, metavar="1,3,32,32", help="once for each input", **repeated)
        each.add_argument("--option", type=_option, metavar="NAME=VALUE", help="one of the target's", **repeated)
        if command is _export:
            each.add_argument("-o", "--output", type=Path, required=True)
    return parser
