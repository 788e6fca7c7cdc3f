"""Draws docs/speed.svg from the saved figures, and prints the tables of docs/performance.md.

python benchmarks/chart.py      (needs matplotlib)
"""

from __future__ import annotations

import json
from pathlib import Path

import matplotlib.pyplot as plt
import numpy as np
from shapes import Costs

from jaxserve.bench.workloads import mixed_lengths

HERE = Path(__file__).parent
COLOURS = {"7b": "#1f5fa8", "1.5b": "#e08a1e"}


def rates(file: str) -> dict[tuple[str, str], dict]:
    figures = map(json.loads, (HERE / "figures" / file).read_text().splitlines())
    return {(one["shape"], one["name"]): one for one in figures if "best_per_s" in one}


def floor_seconds(costs: Costs, name: str) -> float:
    """The least time for a workload if every shared token is computed once and read once a step."""

    def groups(prompts: int, length: int, n: int, tokens: int) -> float:
        steps = (costs.decode(prompts * n, prompts * (length + n * i)) for i in range(1, tokens))
        return prompts * costs.prefill(length) + sum(steps)

    if name == "throughput":
        inputs, outputs = np.array(mixed_lengths()).T
        alive = [(step, outputs > step) for step in range(1, outputs.max())]
        steps = (costs.decode(rows.sum(), (inputs[rows] + step).sum()) for step, rows in alive)
        return sum(map(costs.prefill, inputs)) + sum(steps)
    return {
        "latency": groups(1, 128, 1, 512),
        "rollout": groups(32, 1024, 8, 512),
        "rollout_bad_words": groups(32, 1024, 8, 512),
        "rollout_long": groups(32, 4096, 8, 512),
        "prefill": 64 * costs.prefill(2048),
        "score": 128 * costs.prefill(1024, scored=True),
        "choices": 64 * costs.prefill(704, scored=True),
        "beam": groups(32, 256, 4, 128),
    }[name]


def main() -> None:
    ours, theirs = rates("jaxserve-h100.jsonl"), rates("vllm-0.26.0-h100.jsonl")
    names = [name for shape, name in theirs if shape == "7b"]
    plt.rcParams.update({"svg.hashsalt": "jaxserve", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(7.5, 4.6), layout="constrained")
    for offset, shape in zip((-0.2, 0.2), COLOURS, strict=True):
        print(f"\n| {shape} | jaxserve | vLLM | Ratio | At the floor |\n|---|---:|---:|---:|---:|")
        ratios = []
        for name in names:
            mine, other = ours[shape, name]["best_per_s"], theirs[shape, name]["best_per_s"]
            best = ours[shape, name]["tokens"] / floor_seconds(Costs(shape), name)
            ratios.append(mine / other)
            print(f"| {name} | {mine:,} | {other:,} | {mine / other:.2f} | {best:,.0f} |")
        places, label = np.arange(len(names)) + offset, f"Qwen2.5-{shape.upper()} shape"
        bars = axes.barh(places, np.subtract(ratios, 1), 0.38, 1, color=COLOURS[shape], label=label)
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.75, 36), xlabel="Tokens a second, as a multiple of vLLM 0.26's")
    axes.set_xticks([1, 2, 3, 5, 10, 20], ["1", "2", "3", "5", "10", "20"])
    axes.set_yticks(range(len(names)), names)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("jaxserve on one H100, random weights")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(HERE.parent / "docs" / "speed.svg", metadata={"Date": None})


if __name__ == "__main__":
    main()
