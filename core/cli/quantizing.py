"""`core-quant quantize`: from a model's name and a text to a verified file."""

import argparse
from pathlib import Path
from typing import Any

from torch import Tensor

from core import ptq
from core.backend import WeightsManager
from core.backend.report import raise_errors
from core.errors import ConfigError
from core.tensor.nesting import map_leaves
from core.workflow.quantize import quantize
from core.workflow.targets import in_installed_case, manager_for, targets

_SEARCH_SAMPLES, _SEARCH_LENGTH = 2, 128  # for the widths: the model runs once for each layer and width
_WIDTHS = (4, 5, 8)


def quantized(given: argparse.Namespace) -> tuple[str, dict[str, Any]]:
    """What to print, as text and as fields."""
    manager = manager_for(in_installed_case(given.target))
    if not issubclass(manager, WeightsManager):
        others = ", ".join(name for name, each in targets().items() if issubclass(each, WeightsManager))
        remedy = f"Choose one of {others}." if others else "Install core-plugin-llm."
        raise ConfigError(f"target '{manager.name}' takes no language model.", remedy)
    manager.require_writable(given.output)
    output, text, source = (Path(x).expanduser().resolve() for x in (given.output, given.text, given.model))
    is_of_the_model = output.parent == source and output.is_file() and output.suffix != f".{manager.name}"
    if output == text or is_of_the_model:
        raise ConfigError("the file would replace one of the inputs.", "Choose another `--output`.", str(given.output))
    model, calibration, held_out, options = manager.job(given.model, _read(given.text), given.samples, given.length)
    before, progress = manager.measure(model, held_out), not given.json
    model = quantize(model, manager, weight_bits=given.weight_bits, group_size=given.group_size, check=False)
    raise_errors(manager.check(model, **options))
    if given.max_megabytes is not None:
        few = map_leaves(_shortened, [*calibration[:_SEARCH_SAMPLES]])
        ptq.allocate_bits(model, few, choices=_WIDTHS, max_size_bits=given.max_megabytes * 8e6, progress=progress)
    steps = ptq.optimize(model, calibration, effort=given.effort, progress=progress)
    match = manager.export(model, path=given.output, **options).verification
    after = manager.measure(model, held_out)
    size = sum(each.stat().st_size for each in (output.iterdir() if output.is_dir() else [output]))
    figures = [
        f"{name.capitalize()} on held-out text: {after[name]:.2f}, and {x:.2f} in float." for name, x in before.items()
    ]
    lines = [str(steps), str(match), f"Wrote {given.output}: {size / 1e6:.1f} MB.", *figures]
    fields = {"target": manager.name, "path": str(given.output), "bytes": size, "float": before, "quantized": after}
    return "\n".join(lines), fields


def _shortened(x: Any) -> Any:
    return x[:, :_SEARCH_LENGTH] if isinstance(x, Tensor) else x


def _read(path: Path) -> str:
    try:
        text = path.expanduser().read_text(encoding="utf-8-sig")
    except OSError as error:
        raise ConfigError(f"it cannot be read: {error.strerror}.", "Pass a text file as `--text`.", str(path)) from None
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise ConfigError("it is not text in UTF-8.", "Save it with that encoding.", str(path))
    return text
