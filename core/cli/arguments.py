"""The command's arguments, as people type them."""

import argparse
import json
import math
import os
import re
from collections.abc import Sequence
from importlib import metadata
from pathlib import Path
from typing import Any, NoReturn

from core.errors import ConfigError

_CODES = "exit codes: 0 done, 1 the target cannot run the model, 2 a mistake in the call, 3 verification failed"
_RESERVED = {"model", "target", "example", "path", "verify", "cls", "self"}
_PURPOSES = {
    "targets": "list the installed targets",
    "check": "say what a target would refuse, before any training",
    "export": "write a target's file, and verify it",
    "quantize": "quantize a language model on a text, and write its file",
}
_SHAPE_FLAGS = ("--input-shape", "--input_shape")
_SEPARATORS = ",x*\N{MULTIPLICATION SIGN}"
_ANY_BATCH = r"-1|\?|none|batch_size|batch|n|b"
_SHAPE_WORD = re.compile(rf"(torch\.size)?[(\[]*({_ANY_BATCH})?[\d\s{_SEPARATORS})\]]*", re.IGNORECASE)


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The command, its options and its files may come in any order."""
    parser, commands = _parsers()
    words = _with_whole_shapes(arguments)
    takes_value = [False, *[word.startswith("-") and word != "--json" and "=" not in word for word in words]]
    place = next((index for index, word in enumerate(words) if word in commands and not takes_value[index]), None)
    if place is None:
        return parser.parse_args(words)
    given = commands[words.pop(place)].parse_intermixed_args(words)
    if getattr(given, "checkpoint", None) and _is_factory(given.checkpoint) and not _is_factory(given.factory):
        given.factory, given.checkpoint = given.checkpoint, given.factory
    return given


def _is_factory(word: str) -> bool:
    return ":" in word and not os.path.exists(os.path.expanduser(word))


def _with_whole_shapes(arguments: Sequence[str]) -> list[str]:
    """The shell splits `--input-shape 1 3 32 32` and `1, 3, 32, 32`. `1,3 1,4` is two shapes."""
    words: list[str] = []
    for word in arguments:
        flag, _, shape = (words[-1] if words else "").partition("=")
        if flag not in _SHAPE_FLAGS or not word or not _SHAPE_WORD.fullmatch(word):
            words.append(word)
        elif (
            shape and all(len(re.findall(r"\d+", each)) > 1 for each in (shape, word)) and shape[-1] not in _SEPARATORS
        ):
            words.append(f"{flag}={word}")
        else:
            words[-1] = f"{flag}={shape} {word}"
    return words


def _shape(text: str) -> tuple[int, ...]:
    bare = text.strip().lower().removeprefix("torch.size").strip("()[] ").removesuffix(",")
    sizes = re.split(rf"\s*[{_SEPARATORS}]\s*|\s+", re.sub(rf"^({_ANY_BATCH})(?!\d)", "1", bare))
    if not all(size.isdecimal() and int(size) > 0 for size in sizes):
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is no shape, such as 1,3,32,32")
    if math.prod(map(int, sizes)) > 1 << 30:
        raise argparse.ArgumentTypeError(f"{text.strip()!r} is too large for an example")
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


def _parsers() -> tuple[argparse.ArgumentParser, dict[str, argparse.ArgumentParser]]:
    parser = _Parser("core-quant", description="Checks and exports quantized PyTorch models.", epilog=_CODES)
    parser.add_argument("--version", action="version", version=metadata.version("core-quant"))
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for name, purpose in _PURPOSES.items():
        each = commands.add_parser(name, help=purpose, description=purpose, epilog=_CODES, allow_abbrev=False)
        each.set_defaults(command=name)
        each.add_argument("--json", action="store_true", help="print one JSON object, for an error too")
        if name == "targets":
            continue
        if name == "quantize":
            _add_quantize_options(each)
            continue
        each.add_argument("factory", help="package.module:function or file.py:function, which gives the model")
        each.add_argument("checkpoint", nargs="?", help="a state_dict from torch.save, .safetensors, or their folder")
        each.add_argument("--prefix", help="where the model lies in the checkpoint, if it fits in several places")
        each.add_argument("-t", "--target", required=True)
        repeated: dict[str, Any] = {"action": "append", "default": []}
        each.add_argument(*_SHAPE_FLAGS, type=_shape, metavar="1,3,32,32", help="once for each input", **repeated)
        each.add_argument("--option", type=_option, metavar="NAME=VALUE", help="one of the target's", **repeated)
        if name == "export":
            each.add_argument("-o", "--output", type=Path, required=True)
    return parser, dict(commands.choices)


def _add_quantize_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="a name on the Hugging Face hub, or a folder")
    parser.add_argument("-t", "--target", required=True)
    parser.add_argument("--text", type=Path, required=True, help="to calibrate on, in UTF-8. Its end is held out")
    parser.add_argument("-o", "--output", type=Path, required=True)
    parser.add_argument("--weight-bits", type=_count, default=4, help="default: 4")
    parser.add_argument("--group-size", type=_count, help="default: the target's")
    parser.add_argument("--max-megabytes", type=float, help="choose each layer's width, for weights of this size")
    parser.add_argument("--effort", choices=("normal", "high"), default="normal")
    parser.add_argument("--samples", type=_count, default=32, help="default: 32")
    parser.add_argument("--length", type=_count, default=512, help="the tokens in a sample, default: 512")


def _count(text: str) -> int:
    if not text.strip().isdecimal() or not int(text):
        raise argparse.ArgumentTypeError(f"{text!r} is no whole number from 1 up")
    return int(text)
