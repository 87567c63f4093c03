"""The manager of the `dpuv2` target."""

from core_plugin_dpuv2.handlers import HANDLERS
from core_plugin_pyxir.limits import Limits
from core_plugin_pyxir.manager import PyXIRManager
from core_plugin_pyxir.recipe import recipe_for

# The B4096 build of the ZCU102 and ZCU104, from Xilinx's UG1414 1.4.1 and from PyXIR's checks.
LIMITS = Limits(
    kernels=range(1, 17),
    strides=range(1, 9),
    dilations=None,
    bank_depth=2048,
    same_or_valid=False,
    depthwise=True,
    leaky=True,
    lone_relu=False,
    max_pool_kernels=range(1, 9),
    avg_pool_kernels=range(2, 9),
    square_avg_pool=True,
)


class DPUv2Manager(PyXIRManager):
    """Xilinx's DPUCZDX8G, through PyXIR or as a Q/DQ file."""

    name = "dpuv2"
    handlers = HANDLERS
    limits = LIMITS
    recipe = recipe_for(LIMITS)
    _has_qdq = True
