"""Holds a target to what users count on."""

import tempfile
import warnings
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from core.backend import BaseManager
from core.errors import PluginError
from core.graph.isolation import isolated
from core.ptq import calibrate
from core.testing.networks import Case, cases
from core.workflow.check import check
from core.workflow.export import export
from core.workflow.quantize import quantize
from core.workflow.targets import manager_for
from core.workflow.verify import verify

_SAMPLES = 12


class _Breach(Exception):
    pass


def check_target(name: str | type[BaseManager]) -> dict[str, str | None]:
    """Tries a target on a range of small networks.

    `check` must refuse each with a remedy, or else it must export, and its file must match on new data. The model must
    stay as it was, a second export must give the same bytes, and at least one network must be taken.

    Args:
        name: A name from `core.targets()`, or a manager class.

    Returns:
        For each network, why it was refused, or None if it was exported.

    Raises:
        PluginError: The target fails. The message lists every network on which it does.
    """
    manager = manager_for(name)
    outcomes: dict[str, str | None] = {}
    breaches, first_error = list[str](), None
    files: list[bytes] = [b""]
    with (
        isolated(),
        torch.random.fork_rng(devices=[]),
        warnings.catch_warnings(),
        tempfile.TemporaryDirectory() as folder,
    ):
        warnings.simplefilter("ignore", UserWarning)  # they are about these networks
        for case in cases():
            if case.is_float and manager.recipe is None:
                continue
            try:
                outcomes[case.name] = _tried(manager, case, Path(folder), files)
            except Exception as error:
                cause = error if isinstance(error, _Breach) else f"{type(error).__name__}: {error}"
                own_remedy = f" {error.remedy}" if isinstance(error, PluginError) else ""
                breaches.append(f"\n- {case.name}: {str(cause).splitlines()[0]}{own_remedy}")
                first_error = first_error or error
    if not breaches and None not in outcomes.values():
        breaches = [f"\n- It refuses every network. The {case} because of {why}" for case, why in outcomes.items()][:1]
    if breaches:
        remedy = "What the target cannot compute exactly, its handlers must refuse through `self.error`, with a remedy."
        cause = f"it does not conform.{''.join(breaches)}"
        raise PluginError(cause, remedy, f"target '{manager.name}'") from first_error
    return outcomes


def _tried(manager: type[BaseManager], case: Case, folder: Path, files: list[bytes]) -> str | None:
    """`files` holds the contents that this network's file cannot have, and gets its own."""
    torch.manual_seed(0)
    data, unseen = (tuple(torch.randn(_SAMPLES, *shape) * spread for shape in case.shapes) for spread in (1, 2))
    model, example = case.build(), tuple(x[:2] for x in data)
    if case.is_float:
        model = quantize(model.eval(), manager, example, check=False)
    calibrate(model, [data], progress=False, across_ranks=False)
    before = _state(model.train())
    report = check(model, manager, example)
    for problem in report.problems:
        if not (problem.layer and problem.message and problem.remedy.strip()):
            raise _Breach(f"`check` reports a problem without a layer, a message or a remedy: {problem}")
    refusal = next((f"{each.layer}: {each.message}" for each in report.problems if each.severity == "error"), None)
    if refusal is None:
        paths = folder / "first", folder / "second"
        verify(model, export(model, manager, example, paths[0], verify=False), [unseen])
        export(model, manager, example, paths[1], verify=False)
        if paths[0].read_bytes() != paths[1].read_bytes():
            raise _Breach("two exports of one model give different files.")
        if paths[0].read_bytes() in files:
            raise _Breach("its saved file is empty, or the same as another network's.")
        files.append(paths[0].read_bytes())
    elif check(model, manager, example, rehearse=False).ok:  # a failed rehearsal protects the user, but is no refusal
        raise _Breach(f"its handlers take the network, and the export then fails at {refusal}")
    if _state(model) != before:
        raise _Breach("the caller's model or the random state has changed.")
    return refusal


def _state(model: nn.Module) -> list[Any]:
    tensors: list[Tensor] = [*model.state_dict().values(), torch.get_rng_state()]
    modules = [(path, type(x), x.training, len(x._forward_hooks), sorted(vars(x))) for path, x in model.named_modules()]
    return [modules, [x.tolist() for x in tensors]]
