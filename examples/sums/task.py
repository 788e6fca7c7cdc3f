"""Sums of two digits. To write the data for a trainer: task.py FILE [--verl]"""

import itertools
import json
import re
import sys

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def sums():
    """Yields each chat with its answer, twelve times over."""
    # No zeros: with them, a model is rewarded for repeating the question, and settles for that.
    for _, a, b in itertools.product(range(12), range(1, 10), range(1, 10)):
        yield [{"role": "user", "content": f"What is {a} + {b}?"}], str(a + b)


def compute_score(solution_str, ground_truth, **_):
    """1 if the first number in the answer is the sum."""
    first = re.search(r"\d+", solution_str)
    return float(bool(first) and first[0] == ground_truth)


if __name__ == "__main__":
    with open(sys.argv[1], "w") as file:
        for chat, total in sums():
            for_swift = dict(messages=chat, total=total)
            for_verl = dict(prompt=chat, data_source="sums", reward_model={"ground_truth": total})
            print(json.dumps(for_verl if "--verl" in sys.argv else for_swift), file=file)
