"""Finds the least arena in which TFLite Micro allocates a file's tensors."""

import subprocess
import sys

from core_plugin_tflite.runtimes import ample_arena

# In a process of its own, since the interpreter prints each failure, and aborts if its own objects have no room.
_SEARCH = """
import bisect, sys
from tflite_micro.python.tflite_micro.runtime import Interpreter

def fits(size):
    try:
        Interpreter.from_bytes(content, arena_size=size)
    except RuntimeError:
        return False
    return True

content, sizes = sys.stdin.buffer.read(), range(1024, int(sys.argv[1]), 16)
print(sizes[bisect.bisect_left(sizes, True, key=fits)])
"""


def least_arena(content: bytes) -> int:
    command = sys.executable, "-P", "-c", _SEARCH, str(ample_arena(content))
    return int(subprocess.run(command, input=content, capture_output=True, check=True).stdout.split()[-1])
