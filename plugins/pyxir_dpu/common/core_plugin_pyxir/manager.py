"""The manager that both generations subclass."""

import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, ClassVar

import onnx
from torch import Tensor, nn

from core import Artifact, ConfigError
from core.backend import BaseHandler, LoweredModel, Site
from core.backend.onnx import ONNXBaseManager, move_domain_attributes_into_domain
from core.quant import Quantizer
from core_plugin_pyxir.constraints import constraints_for
from core_plugin_pyxir.handlers import DPUHandler
from core_plugin_pyxir.limits import Limits
from core_plugin_pyxir.placeholders import PLACEHOLDERS
from core_plugin_pyxir.qdq.conversion import OPSET, convert_to_qdq
from core_plugin_pyxir.regions import SPLIT
from core_plugin_pyxir.review import review
from core_plugin_pyxir.simulator import simulate
from core_plugin_pyxir.transforms import drop_private_attributes, read_first_without_positions, store_codes


class PyXIRManager(ONNXBaseManager):
    """ONNX with the positions of PyXIR's dialect. A subclass gives `name`, `limits`, `recipe` and `handlers`.

    Args:
        weights: "values" stores `code * 2**-position` as float32, which is what PyXIR hands on. "codes" stores the
            integers, for tools that were written for that older form.
        form: "pyxir" is PyXIR's dialect. "qdq", which only `dpuv2` has, is standard ONNX at opset 17 with
            QuantizeLinear and DequantizeLinear nodes, as amd-quark writes it for the Vitis AI execution provider.
    """

    limits: ClassVar[Limits]
    executor = "the integer simulator of the DPU"
    placeholders = PLACEHOLDERS
    onnx_passes: Sequence[Any] = ("extract_constant_to_initializer", "eliminate_unused_initializer")
    model_transforms = (move_domain_attributes_into_domain, drop_private_attributes, read_first_without_positions)
    single_sample = True  # PyXIR discards the batch size
    max_weight_bytes = 2_000_000_000  # the file holds float32 weights, and no DPU has the memory
    debug_markers = False
    _has_qdq: ClassVar[bool] = False

    def __init__(self, *, weights: str = "values", form: str = "pyxir", **options: Any) -> None:
        if form == "qdq":
            self._require_qdq(weights, options.pop("opset_version", None))
        elif form != "pyxir":
            remedy = 'Pass "pyxir" or "qdq".' if self._has_qdq else "Leave it out."
            raise ConfigError(f"`form` cannot be {form!r}.", remedy, f"target '{self.name}'")
        super().__init__(**options)
        if weights not in ("values", "codes"):
            raise ConfigError(f"`weights` cannot be {weights!r}.", 'Pass "values" or "codes".', f"target '{self.name}'")
        self.weights, self.form = weights, form
        self._holders: dict[str, str] = {}

    def _require_qdq(self, weights: str, opset: Any) -> None:
        target = f"target '{self.name}'"
        if not self._has_qdq:
            remedy = "Leave out `form`, or quantize and export for 'dpuv2'."
            raise ConfigError("this DPU has no Q/DQ form: its file is for PyXIR.", remedy, target)
        if weights == "codes":
            raise ConfigError("the Q/DQ form always stores int8 codes.", "Leave out `weights`.", target)
        if opset not in (None, OPSET):
            raise ConfigError(f"the Q/DQ form has opset {OPSET}, not {opset!r}.", "Leave out `opset_version`.", target)

    @property
    def constrain_remedy(self) -> str:
        call = f'core.targets()["{self.name}"].constrain(model, example)'
        return (
            f"Call `{call}`, best before training. It moves no `Fixed` scale, and serves a layer that is called twice "
            "only while the two ranges are within a factor of 2**16."
        )

    @classmethod
    def export(cls, model: nn.Module, example: Any = None, path: Any = None, **options: Any) -> Artifact:
        """See `core.export`. It warns if PyXIR would run layers in float that were verified as the DPU's."""
        artifact = super().export(model, example, path, **options)
        if splits := [problem for problem in artifact.report.problems if SPLIT in problem.message]:
            first, more = splits[0], f" `core.check` lists {len(splits) - 1} more." * (len(splits) > 1)
            warnings.warn(f"{first.layer}: {first.message}{more}\nRemedy: {first.remedy}", stacklevel=3)
        return artifact

    def keeps(self, site: Site) -> bool:
        """Only work on constants: PyXIR would give many ordinary operators to the DPU, without positions."""
        return all(constant is not None for constant in site.constants)

    def constraints(self, sites: Sequence[Site]) -> Mapping[Quantizer, Callable[[Tensor], Tensor]]:
        return constraints_for(sites)

    def review(self, handlers: Sequence[BaseHandler]) -> None:
        review(handlers, self.constrain_remedy, self.form == "qdq")

    def write(self, lowered: LoweredModel) -> onnx.ModelProto:
        for handler in lowered.handlers:
            site = handler.site
            if isinstance(handler, DPUHandler) and handler.only_moves and not handler.stages:
                if self.form == "qdq" and handler.pending is not None:  # it has a node that rounds
                    continue
                source = f"{site.producers[0].key}/output" if site.producers[0] else site.input_names[0] or ""
                self._holders[f"{site.key}/output"] = self._holders.get(source, source)
        return super().write(lowered)

    def finish(self, model: onnx.ModelProto) -> onnx.ModelProto:
        if self.form == "qdq":
            convert_to_qdq(model)
        elif self.weights == "codes":
            store_codes(model)
        return super().finish(model)

    def run(self, model: onnx.ModelProto, *inputs: Tensor) -> Sequence[Any]:
        values = simulate(model, *inputs)
        return [values[value.name] for value in model.graph.output]

    def inspect(self, model: onnx.ModelProto, inputs: Sequence[Tensor], keys: Collection[str]) -> Mapping[str, Any]:
        """A site that writes no node is read where the one before it is."""
        values = simulate(model, *inputs)
        names = {key: self._holders.get(f"{key}/output", f"{key}/output") for key in keys}
        return {key: values[name] for key, name in names.items() if name in values}
