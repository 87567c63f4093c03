"""The handlers of the `finn` target."""

from core_plugin_finn.handlers.elementwise import ElementwiseHandler, SoftmaxHandler
from core_plugin_finn.handlers.labels import LabelHandler
from core_plugin_finn.handlers.matrix import ConvHandler, ConvTransposeHandler, LinearHandler
from core_plugin_finn.handlers.merge import CatHandler, SumHandler
from core_plugin_finn.handlers.pooling import AvgPoolHandler, MaxPoolHandler
from core_plugin_finn.handlers.refusals import RefusalHandler
from core_plugin_finn.handlers.resampling import PadHandler, PixelShuffleHandler, UpsampleHandler
from core_plugin_finn.handlers.shape import ReshapeHandler

HANDLERS = (
    *(AvgPoolHandler, CatHandler, ConvHandler, ConvTransposeHandler, ElementwiseHandler, LabelHandler, LinearHandler),
    *(MaxPoolHandler, PadHandler, PixelShuffleHandler, RefusalHandler, ReshapeHandler, SoftmaxHandler, SumHandler),
    UpsampleHandler,
)
