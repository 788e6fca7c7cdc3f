"""Plots what `examples/grpo.py --out` wrote: `plot_rewards.py IN.json OUT.svg`."""

import json
import sys
from pathlib import Path

import matplotlib.pyplot as plt

plt.rcParams["svg.fonttype"] = "none"
figure, axes = plt.subplots(figsize=(6, 3), layout="constrained")
for questions, rewards in json.loads(Path(sys.argv[1]).read_text()).items():
    axes.plot(rewards, label=questions)
axes.legend(frameon=False)
axes.set(xlabel="step", ylabel="share of answers that are right", ylim=(0, 1.02))
axes.spines[["top", "right"]].set_visible(False)
figure.savefig(sys.argv[2], metadata={"Date": None})
