"""Language models: the `gguf` target for llama.cpp, and `compressed_tensors` for transformers and vLLM.

transformers is imported only where it is used, since the core imports every plugin to list its targets.
"""

from core.backend import hooks_for
from core_plugin_llm.compressed.manager import CompressedTensorsManager
from core_plugin_llm.gguf_files.formats import MXFP4, Q4_0, Q4_1, Q5_0, Q8_0
from core_plugin_llm.gguf_files.manager import GGUFManager

__all__ = ["MXFP4", "Q4_0", "Q4_1", "Q5_0", "Q8_0", "CompressedTensorsManager", "GGUFManager"]

core_managers, core_handlers, core_placeholders, core_transforms = hooks_for(GGUFManager, CompressedTensorsManager)
