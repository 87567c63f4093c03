"""Times 4-bit training steps beside float, torchao and Brevitas. It prints Markdown, and draws a plot."""

import argparse
import platform
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import torch

import overheads
import steps
from networks import NETWORKS
from printing import cpu, table
from steps import FLOAT, LIBRARIES, Cost

THREADS = (1, 2)
Results = Mapping[tuple[int, str], Mapping[str, Cost]]  # by threads and network, then by library
COMPARED = [library for library in LIBRARIES if library != FLOAT]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=30, help="for each network and thread count (default: 30)")
    parser.add_argument("--plot", type=Path, default=Path("training.png"), help="default: training.png")
    parser.add_argument("--device", default="cpu", help="on another device, it prints the steps' tables alone")
    args = parser.parse_args()
    if not args.plot.parent.is_dir():
        parser.error(f"there is no folder {args.plot.parent}")
    packages = ("core-quant", "torch", "numba", "torchao", "brevitas")
    versions = ", ".join(f"{package} {metadata.version(package)}" for package in packages)
    print(f"{cpu()}. Python {platform.python_version()}, {versions}.", flush=True)
    results = {}
    for threads in THREADS if args.device == "cpu" else THREADS[:1]:
        torch.set_num_threads(threads)
        results |= {(threads, name): steps.compare(name, LIBRARIES, args.seconds, args.device) for name in NETWORKS}
    print(f"\nTime over float's:\n\n{time_table(results)}\n\nBytes saved over float's:\n\n{memory_table(results)}")
    if args.device != "cpu":
        return
    plot(results, args.plot)
    torch.set_num_threads(1)
    print(f"\n`import core` adds {overheads.import_share():.1%} to `import torch`.\n", flush=True)
    rows = [[verb, f"{a:.1f}", f"{b:.1f}", f"{b / a:.1f}"] for verb, (a, b) in overheads.verb_seconds().items()]
    print(table(["Seconds", *(f"{depth} layers" for depth in overheads.DEPTHS), "Ratio"], rows))


def time_table(results: Results) -> str:
    rows = [
        [name, str(threads), f"{costs[FLOAT].seconds * 1e3:.1f}", *(f"{costs[each].ratio:.2f}" for each in COMPARED)]
        for (threads, name), costs in results.items()
    ]
    return table(["Network", "Threads", "Float (ms)", *COMPARED], rows)


def memory_table(results: Results) -> str:
    rows = [
        [
            name,
            *(f"{results[1, name][each].saved_bytes / results[1, name][FLOAT].saved_bytes:.2f}" for each in COMPARED),
        ]
        for name in NETWORKS
    ]
    return table(["Network", *COMPARED], rows)


def plot(results: Results, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 4.2), layout="constrained")
    for threads, axes in zip(THREADS, figure.subplots(1, len(THREADS), sharex=True, sharey=True), strict=True):
        for index, library in enumerate(COMPARED):
            places = [row + (index - 1.5) * 0.21 for row in range(len(NETWORKS))]
            ratios = [results[threads, name][library].ratio for name in NETWORKS]
            axes.bar_label(axes.barh(places, ratios, 0.2, label=library), fmt="%.2f", padding=2, fontsize=8)
        axes.axvline(1, color="grey", linewidth=0.8, zorder=0)
        axes.set(title=f"{threads} thread{'s' * (threads > 1)}", xlabel="Forward and backward, over float's time")
        axes.set(yticks=range(len(NETWORKS)), yticklabels=list(NETWORKS), ylim=(len(NETWORKS) - 0.5, -0.5), xmargin=0.1)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper center", ncols=len(COMPARED), frameon=False)
    figure.savefig(path, dpi=100)


if __name__ == "__main__":
    main()
