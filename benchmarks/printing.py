"""What all benchmarks print: Markdown tables, and the CPU."""

import platform
from collections.abc import Iterable, Sequence
from pathlib import Path


def table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    rule = ["---", *["---:"] * (len(header) - 1)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (header, rule, *rows))


def cpu() -> str:
    """On x86 Linux, with the instructions that decide how fast the integer kernels are and whether they saturate."""
    source = Path("/proc/cpuinfo")
    lines = source.read_text().splitlines() if source.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (text.partition(":") for text in lines)}
    name = fields.get("model name") or platform.processor() or platform.machine()
    if "flags" not in fields:
        return name
    features = (label if label.lower() in fields["flags"] else f"no {label}" for label in ("AVX2", "VNNI"))
    return f"{name} ({', '.join(features)})"
