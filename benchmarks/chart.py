"""Draws the results of `latency.py --json`: how many times as long as trtcore each peer takes. It needs matplotlib."""

import argparse
import json
from pathlib import Path

import matplotlib.pyplot as plt

PEERS = {
    "eager-graph": ("Eager in a CUDA graph", "s"),
    "inductor": ("Inductor", "^"),
    "inductor-autotuned": ("Inductor, autotuned", "v"),
    "torch-trt-graph": ("Torch-TensorRT with graphs", "o"),
    "bare-engine": ("Bare engine", "D"),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("picture", type=Path)
    arguments = parser.parse_args()
    times = {(each["model"], each["peer"]): each["ms"] for each in json.loads(arguments.results.read_text())}
    names = [model for model, peer in times if peer == "trtcore"]

    figure, axes = plt.subplots(figsize=(8, 4.5), layout="constrained")
    axes.axvline(1, color="black", label="trtcore")
    for peer, (label, marker) in PEERS.items():
        rows = [row for row, name in enumerate(names) if (name, peer) in times]
        ratios = [times[names[row], peer] / times[names[row], "trtcore"] for row in rows]
        axes.scatter(ratios, rows, marker=marker, label=label, zorder=3)
    axes.set_xscale("log")
    axes.set_xticks(ticks := [0.5, 0.75, 1, 1.5, 2, 3, 5], [f"{each}x" for each in ticks])
    axes.minorticks_off()
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.set_xlabel("Time of a call, relative to trtcore's. Right of the line, trtcore is faster.")
    axes.grid(alpha=0.3)
    figure.legend(loc="outside upper center", ncols=3)
    figure.savefig(arguments.picture)


if __name__ == "__main__":
    main()
