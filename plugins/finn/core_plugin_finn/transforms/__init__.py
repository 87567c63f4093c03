"""The passes of the `finn` target."""

from core_plugin_finn.transforms.annotations import WriteAnnotations
from core_plugin_finn.transforms.bipolar import UseBipolar
from core_plugin_finn.transforms.ends import ShapeOnHost
from core_plugin_finn.transforms.forks import PoolForksChannelsLast
from core_plugin_finn.transforms.order import ShapeInputFirst, ThresholdFirst

PASSES = (
    WriteAnnotations(),
    ThresholdFirst(),
    ShapeInputFirst(),
    UseBipolar(),
    PoolForksChannelsLast(),
    ShapeOnHost(),
    "eliminate_unused_initializer",
)
