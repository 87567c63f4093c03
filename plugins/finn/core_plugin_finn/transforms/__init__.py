"""The passes of the `finn` target."""

from core_plugin_finn.transforms.annotations import WriteAnnotations
from core_plugin_finn.transforms.bipolar import UseBipolar
from core_plugin_finn.transforms.ends import ShapeOnHost
from core_plugin_finn.transforms.forks import FlattenForEachLayer, RefuseTwins
from core_plugin_finn.transforms.labels import WriteTopK
from core_plugin_finn.transforms.layouts import ChannelsLast
from core_plugin_finn.transforms.names import NameLayers
from core_plugin_finn.transforms.order import ShapeInputFirst, ThresholdFirst
from core_plugin_finn.transforms.softmax import SoftmaxOnHost

_WRITES = (WriteAnnotations(), WriteTopK(), SoftmaxOnHost(), NameLayers())
_REWRITES = (ThresholdFirst(), ShapeInputFirst(), UseBipolar(), FlattenForEachLayer(), ChannelsLast(), ShapeOnHost())
PASSES = (*_WRITES, RefuseTwins(), *_REWRITES, "eliminate_unused_initializer")
