"""The manager of the `dpuv1` target."""

from core_plugin_dpuv1.handlers import HANDLERS
from core_plugin_pyxir.limits import Limits
from core_plugin_pyxir.manager import PyXIRManager
from core_plugin_pyxir.recipe import recipe_for

# From the layer table of Xilinx's ml-suite, and from PyXIR's checks.
LIMITS = Limits(
    kernels=range(1, 16),
    strides=(1, 2, 4, 8),
    dilations=(1, 2, 4),
    bank_depth=None,
    same_or_valid=True,
    depthwise=False,
    leaky=False,
    lone_relu=True,
    max_pool_kernels=range(1, 16),
    avg_pool_kernels=range(1, 16),
    square_avg_pool=False,
)


class DPUv1Manager(PyXIRManager):
    """Xilinx's DPUCADX8G, through PyXIR."""

    name = "dpuv1"
    executor = "the integer simulator of the DPU (with DPUv2's rounding, which is unconfirmed for DPUv1)"
    handlers = HANDLERS
    limits = LIMITS
    recipe = recipe_for(LIMITS)
