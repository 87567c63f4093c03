"""Gets llama.cpp's tokens and predictions for a text, from the file that `llama-perplexity` can save them in."""

import re
import shutil
import subprocess
import tempfile
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from core import VerificationError

DEPTH = 16  # it keeps the log-probabilities down to this far below the best
_PROGRAM, _CHUNKS = "llama-perplexity", 4


class Predictions(NamedTuple):
    """`tokens` has a row for each chunk. `scores` are for the second half of each, less the last token."""

    version: str
    tokens: Tensor
    scores: Tensor


def is_installed() -> bool:
    return shutil.which(_PROGRAM) is not None


def predictions(path: Path, text: str, length: int) -> Predictions:
    with tempfile.TemporaryDirectory() as folder:
        source, saved = Path(folder, "text"), Path(folder, "scores")
        source.write_bytes(text.encode())
        sizes = ["--ctx-size", length, "--batch-size", length, "--chunks", _CHUNKS, "-t", torch.get_num_threads()]
        # So few tokens at a time take the kernels that generation does. A build with BLAS would otherwise run in float.
        sizes += ["--ubatch-size", 8]
        _call("--model", path, "--file", source, "--no-escape", "--no-warmup", "--kl-divergence-base", saved, *sizes)
        content = saved.read_bytes()
    length, classes, chunks = np.frombuffer(content, np.int32, 3, len("_logits_")).tolist()
    tokens = np.frombuffer(content, np.int32, chunks * length, 20).reshape(chunks, length)
    rows = np.frombuffer(content, np.uint16, offset=20 + tokens.nbytes).reshape(chunks, -1, 4 + classes + classes % 2)
    step, least = np.split(rows[..., :4].copy().view(np.float32), 2, -1)
    version = re.search(r"version: (.+)", _call("--version"))
    scores = torch.tensor(rows[..., 4 : 4 + classes] * step + least)
    return Predictions(f"llama.cpp {version[1] if version else ''}".strip(), torch.tensor(tokens).long(), scores)


def _call(*arguments: object) -> str:
    done = subprocess.run([_PROGRAM, *map(str, arguments)], capture_output=True, text=True, errors="replace")
    if done.returncode:
        said = [line for line in done.stderr.splitlines() if "error" in line.lower()] or done.stderr.splitlines()[-1:]
        remedy = "Upgrade llama.cpp, or report this to the makers of the target. `verify=False` gives the file."
        raise VerificationError(f"llama.cpp cannot run the file: {' '.join(said[:2])}", remedy)
    return done.stdout + done.stderr
