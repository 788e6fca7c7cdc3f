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
NAMES = (
    *("rollout", "rollout_bad_words", "rollout_long", "tail", "mixed", "schema", "agent"),
    *("latency", "throughput", "prefill", "score", "choices", "beam"),
)
# The options that tell figures apart, as each engine spells them. Others only made vLLM start.
SETTINGS = {
    "quantization": "FP8 weights",
    "kv_cache_dtype": "FP8 pages",
    "batch_invariant": "exact",
    "VLLM_BATCH_INVARIANT": "exact",
    "speculative_config": "drafts",
}
Rates = dict[tuple[str, str], dict]  # by shape, with any setting after it, and workload


def rates(file: str) -> Rates:
    found = {}
    for one in map(json.loads, (HERE / "figures" / file).read_text().splitlines()):
        settings = [SETTINGS[option] for option in one.get("options", ()) if option in SETTINGS]
        if "best_per_s" in one:
            found[", ".join([one["shape"], *settings]), one["name"]] = one
    return found


def floor_seconds(costs: Costs, name: str) -> float | None:
    """The least time for a workload if every shared token is computed once and read once a step.

    There is none for workloads whose batches depend on how the engine schedules them.
    """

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
        "mixed": groups(32, 1024, 8, 512),
        "schema": groups(256, 256, 1, 256),
        "prefill": 64 * costs.prefill(2048),
        "score": 128 * costs.prefill(1024, scored=True),
        "choices": 64 * costs.prefill(704, scored=True),
        "beam": groups(32, 256, 4, 128),
    }.get(name)


def print_tables(ours: Rates, newer: Rates, older: Rates) -> None:
    for shape in COLOURS:
        print(f"\n| Qwen2.5-{shape.upper()} shape | jaxserve | vLLM | Ratio | At the floor |")
        print("|---|---:|---:|---:|---:|")
        for name in NAMES:
            mine = ours[shape, name]
            other = (older | newer)[shape, name]["best_per_s"]
            mark = "" if (shape, name) in newer else "†"
            ratio = mine["best_per_s"] / other
            floor = floor_seconds(Costs(shape), name)
            best = f"{mine['tokens'] / floor:,.0f}" if floor else ""
            compared = f"{mark}{other:,} | {ratio:.2f}"
            print(f"| {name} | {mine['best_per_s']:,} | {compared} | {best} |")


def print_others(ours: Rates, theirs: Rates) -> None:
    print("\n| Shape and setting | Workload | jaxserve | vLLM | Ratio |")
    print("|---|---|---:|---:|---:|")
    for key in sorted(key for key in ours if key[0] not in COLOURS):
        mine = ours[key]["best_per_s"]
        other = theirs.get(key, {}).get("best_per_s")
        compared = f"{other:,} | {mine / other:.2f}" if other else " | "
        print(f"| {' | '.join(key)} | {mine:,} | {compared} |")


def draw(ours: Rates, theirs: Rates) -> None:
    names = [name for name in NAMES if ("7b", name) in theirs]
    plt.rcParams.update({"svg.hashsalt": "jaxserve", "svg.fonttype": "none"})
    figure, axes = plt.subplots(figsize=(7.5, 5.2), layout="constrained")
    for offset, shape in zip((-0.2, 0.2), COLOURS, strict=True):
        rows = [row for row, name in enumerate(names) if (shape, name) in theirs]
        keys = [(shape, names[row]) for row in rows]
        ratios = np.array([ours[key]["best_per_s"] / theirs[key]["best_per_s"] for key in keys])
        label = f"Qwen2.5-{shape.upper()} shape"
        bars = axes.barh(
            np.add(rows, offset), ratios - 1, 0.38, 1, color=COLOURS[shape], label=label
        )
        axes.bar_label(bars, [f"{ratio:.2f}" for ratio in ratios], padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlim=(0.6, 18), xlabel="Tokens a second, as a multiple of vLLM 0.35's")
    axes.set_xticks([1, 2, 3, 5, 10], ["1", "2", "3", "5", "10"])
    axes.set_yticks(range(len(names)), names)
    axes.minorticks_off()
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_title("jaxserve on one H100, random weights")
    axes.legend(frameon=False, loc="upper right")
    figure.savefig(HERE.parent / "docs" / "speed.svg", metadata={"Date": None})


def main() -> None:
    ours = rates("jaxserve-h100.jsonl")
    newer = rates("vllm-0.35.0-h100.jsonl")
    print_tables(ours, newer, rates("vllm-0.26.0-h100.jsonl"))
    print_others(ours, newer)
    draw(ours, newer)


if __name__ == "__main__":
    main()
