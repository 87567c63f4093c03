"""Base classes for the handlers of ONNX targets."""

from abc import abstractmethod
from typing import Any, ClassVar

from torch import Tensor, nn

from core.backend.handler import BaseHandler
from core.backend.onnx.debug import DebugMarker
from core.errors import UnsupportedError
from core.graph.sites.site import Site


class ONNXBaseHandler(BaseHandler):
    """A handler whose placeholder calls and torch operators become ONNX nodes."""

    @abstractmethod
    def symbolic_execution(self, *args: Any, **kwargs: Any) -> Any:
        """Computes the site. It runs on real tensors, and on shapes alone while the file is written."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return self.symbolic_execution(*args, **kwargs)

    def attach_debug_info(self, result: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
        """A DebugMarker on the real values of each of its sites' `debug_names`, given `forward`'s result and arguments.

        The markers hang beside the graph, and feed nothing. Absorbing sites hides their inputs: override this to mark
        those too.
        """
        return markers_on(self, result)


def markers_on(handler: BaseHandler, result: Any) -> list[Tensor]:
    names = handler.last_site.debug_names
    values = handler.decode(result) if names else None
    return [DebugMarker(values, export_debug_name=name) for name in names]


class NoOpHandler(ONNXBaseHandler):
    """Hands on its first input, and writes no node. Subclass it to set `handled_layer`."""

    def prepare_for_export(self, site: Site) -> None:
        pass

    def symbolic_execution(self, x: Tensor, *args: Any, **kwargs: Any) -> Tensor:
        return x


class _KernelApplHandler:
    """Reads the geometry of a convolution or a pool as ONNX attributes."""

    _dims: ClassVar[int]

    @classmethod
    def kernel_shape(cls, module: nn.Module) -> list[int]:
        return cls._each(module.kernel_size)

    @classmethod
    def stride(cls, module: nn.Module) -> list[int]:
        return cls._each(module.stride or module.kernel_size)

    @classmethod
    def dilation(cls, module: nn.Module) -> list[int]:
        return cls._each(getattr(module, "dilation", 1))

    @classmethod
    def padding(cls, module: nn.Module) -> list[int]:
        """All the beginnings, then all the ends. Where "same" needs an odd amount, the end gets more, as in torch."""
        padding: Any = module.padding
        if padding != "same":
            return cls._each(0 if padding == "valid" else padding) * 2
        totals = [gap * (size - 1) for gap, size in zip(cls.dilation(module), cls.kernel_shape(module), strict=True)]
        return [total // 2 for total in totals] + [total - total // 2 for total in totals]

    @classmethod
    def window(cls, site: Site, module: nn.Module | None = None) -> dict[str, Any]:
        """All four attributes, for the site's layer or for `module`. `ceil_mode` becomes padding at the end.

        A transposed convolution also gets the `output_padding` of this call.
        """
        layer = site.layer if module is None else module
        assert layer is not None
        assert site.output_shape is not None
        kernel, strides, dilations = cls.kernel_shape(layer), cls.stride(layer), cls.dilation(layer)
        dims, pads = cls._dims, cls.padding(layer)
        window = {"kernel_shape": kernel, "strides": strides, "dilations": dilations, "pads": pads}
        if getattr(layer, "transposed", False):
            parts = zip(site.input_shapes[0][-dims:], kernel, strides, dilations, pads[:dims], strict=True)
            least = [(size - 1) * stride + (taps - 1) * gap + 1 - 2 * pad for size, taps, stride, gap, pad in parts]
            extra = [size - each for size, each in zip(site.output_shape[-dims:], least, strict=True)]
            if any(each >= stride for each, stride in zip(extra, strides, strict=True)):
                cause = f"its output padding {extra} is not below its stride {strides}, which ONNX Runtime rejects."
                raise UnsupportedError(cause, "Lower `output_padding`, and `padding` or the result's size with it.")
            return window | {"output_padding": extra}
        for dim in range(dims):
            reach = (site.output_shape[dim - dims] - 1) * strides[dim] + (kernel[dim] - 1) * dilations[dim] + 1
            pads[dims + dim] = max(pads[dims + dim], reach - site.input_shapes[0][dim - dims] - pads[dim])
        return window

    @classmethod
    def _each(cls, value: Any) -> list[int]:
        values = [int(item) for item in (value if isinstance(value, tuple | list) else [value])]
        return values * cls._dims if len(values) == 1 else values


class Kernel1dApplHandler(_KernelApplHandler):
    """A mixin with `kernel_shape`, `stride`, `dilation`, `padding` and `window` for one spatial dimension."""

    _dims = 1


class Kernel2dApplHandler(_KernelApplHandler):
    """A mixin with `kernel_shape`, `stride`, `dilation`, `padding` and `window` for two spatial dimensions."""

    _dims = 2


class Kernel3dApplHandler(_KernelApplHandler):
    """A mixin with `kernel_shape`, `stride`, `dilation`, `padding` and `window` for three spatial dimensions."""

    _dims = 3
