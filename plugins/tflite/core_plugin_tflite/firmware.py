"""What firmware needs to run a file in TFLite Micro."""

import dataclasses
import os
import re
import textwrap
from pathlib import Path

from ai_edge_litert import schema_py_generated as schema

from core import Artifact, ConfigError
from core_plugin_tflite.arena import least_arena
from core_plugin_tflite.managers import MicroManager

_NAMES = {code: name for name, code in vars(schema.BuiltinOperator).items() if isinstance(code, int)}
_METHODS = {"PADV2": "AddPadV2"}  # those that are not the name in camel case


@dataclasses.dataclass(frozen=True)
class Requirements:
    """What a file needs of a microcontroller.

    Attributes:
        flash_bytes: The file's size.
        arena_bytes: The least arena in which the reference kernels run it on this computer. A 32-bit device needs a
            little less for pointers, and optimized kernels such as CMSIS-NN's may add a scratch buffer.
        operators: The methods of `MicroMutableOpResolver` to call, such as `AddConv2D`.
    """

    flash_bytes: int
    arena_bytes: int
    operators: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.flash_bytes} bytes of flash, an arena of {self.arena_bytes}, and {', '.join(self.operators)}."


def requirements(artifact: Artifact) -> Requirements:
    """What this export for `tflite_micro` needs."""
    if not isinstance(getattr(artifact, "manager", None), MicroManager):
        raise ConfigError("this is no export for 'tflite_micro'.", "Pass `core.export(model, 'tflite_micro')`.")
    model = schema.Model.GetRootAs(artifact.model)
    names = [_NAMES[model.OperatorCodes(index).BuiltinCode()] for index in range(model.OperatorCodesLength())]
    methods = (_METHODS.get(name, f"Add{name.title().replace('_', '')}") for name in names)
    return Requirements(len(artifact.model), least_arena(artifact.model), tuple(sorted(methods)))


def write_c_array(artifact: Artifact, folder: str | os.PathLike[str], name: str = "model") -> Requirements:
    """Writes `NAME.c` with the file as `NAME_data`, and `NAME.h` with its size, its arena and its operators.

    Args:
        artifact: An export for `tflite_micro`.
        folder: It is made if it does not exist.
        name: An identifier in C.
    """
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]*", name):
        raise ConfigError(
            f"{name!r} is no identifier in C.", "Use letters, digits and `_`, with a letter first.", "name"
        )
    needs, upper = requirements(artifact), name.upper()
    calls = " && \\\n   ".join(f"(resolver).{method}() == kTfLiteOk" for method in needs.operators)
    header = _HEADER.format(name=name, upper=upper, needs=needs, count=len(needs.operators), calls=calls)
    rows = (artifact.model[start : start + 16] for start in range(0, len(artifact.model), 16))
    values = "".join(f"  0x{row.hex(' ').replace(' ', ', 0x')},\n" for row in rows)
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, f"{name}.h").write_text(header)
    Path(folder, f"{name}.c").write_text(_SOURCE.format(name=name, upper=upper, values=values))
    return needs


_HEADER = textwrap.dedent("""\
    /* Written by core-quant, for TFLite Micro. */
    #ifndef {upper}_DATA_H_
    #define {upper}_DATA_H_

    #define {upper}_DATA_SIZE {needs.flash_bytes}
    /* For the reference kernels, aligned to 16 bytes. Read arena_used_bytes() on the device for its own figure. */
    #define {upper}_ARENA_SIZE {needs.arena_bytes}
    #define {upper}_OPERATOR_COUNT {count}
    /* Takes a tflite::MicroMutableOpResolver<{upper}_OPERATOR_COUNT>, and is true if all were added. */
    #define {upper}_ADD_OPERATORS(resolver) \\
      ({calls})

    #ifdef __cplusplus
    extern "C" {{
    #endif
    extern const unsigned char {name}_data[{upper}_DATA_SIZE];
    #ifdef __cplusplus
    }}
    #endif

    #endif
""")
_SOURCE = textwrap.dedent("""\
    /* Written by core-quant, for TFLite Micro. */
    #include "{name}.h"

    #ifndef __cplusplus
    #include <stdalign.h>
    #endif

    alignas(16) const unsigned char {name}_data[{upper}_DATA_SIZE] = {{
    {values}}};
""")
