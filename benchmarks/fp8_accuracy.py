"""What FP8 weights and FP8 pages cost a real model: its logprob error, MMLU and GSM8K.

python benchmarks/fp8_accuracy.py DATA [--model MODEL] [--mmlu 500] [--gsm8k 100] [engine flags]

DATA holds mmlu/test.jsonl (question, choices, answer) and gsm8k/test.jsonl (question, answer).
MMLU is zero-shot. GSM8K is greedy, with the file's last five items as examples. The error is that
of the logprobs of GSM8K's own solutions, against transformers in float32.
"Same choice" is the share of MMLU's items answered as in the first row.
"""

from __future__ import annotations

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve import LLM, SamplingParams
from jaxserve.cli import options

SETTINGS: dict[str, dict[str, str]] = {
    "plain": {},
    "weights": dict(quantization="fp8"),
    "pages": dict(kv_cache_dtype="fp8"),
    "both": dict(quantization="fp8", kv_cache_dtype="fp8"),
}
SIZES = dict(max_model_len=2048, max_num_seqs=256, max_num_batched_tokens=1024)
SHOTS = 5
FINAL_NUMBER = re.compile(r"#### *(-?[0-9][0-9,]*(\.[0-9]+)?)")

Item = dict[str, Any]


def read(file: Path) -> list[Item]:
    return [json.loads(line) for line in file.read_text().splitlines()]


def spread(items: list[Item], count: int | None) -> list[Item]:
    """Evenly spaced, since MMLU's file is ordered by subject."""
    if count is None or count >= len(items):
        return items
    return [items[index * len(items) // count] for index in range(count)]


def asked(item: Item) -> str:
    return f"Question: {item['question']}\nAnswer:"


def solved(item: Item) -> str:
    return f"{asked(item)} {item['answer']}\n\n"


def final_number(text: str) -> str | None:
    found = FINAL_NUMBER.search(text)
    return found[1].replace(",", "") if found else None


def reference(model: str, items: list[Item]) -> tuple[list[list[int]], np.ndarray]:
    """The tokens of each solved item, and transformers' logprobs of all but their first."""
    import torch
    from transformers import AutoModelForCausalLM, AutoTokenizer

    texts = AutoTokenizer.from_pretrained(model)([solved(item) for item in items])["input_ids"]
    network = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    logprobs = []
    with torch.inference_mode():
        for tokens in texts:
            table = network(torch.tensor([tokens])).logits[0, :-1].log_softmax(-1)
            logprobs += table[range(len(table)), tokens[1:]].tolist()
    return texts, np.array(logprobs)


def logprobs_of(llm: LLM, texts: list[list[int]]) -> np.ndarray:
    scores = llm.score_continuations([ids[:1] for ids in texts], [ids[1:] for ids in texts], False)
    return np.concatenate([score.logprobs for score in scores])


def mmlu_choices(llm: LLM, items: list[Item]) -> np.ndarray:
    contexts = []
    for item in items:
        lines = [f"{letter}. {text}" for letter, text in zip("ABCD", item["choices"], strict=True)]
        contexts += ["\n".join([item["question"].strip(), *lines, "Answer:"])] * 4
    scores = llm.score_continuations(contexts, [" A", " B", " C", " D"] * len(items), False)
    return np.reshape([score.logprob for score in scores], (len(items), 4)).argmax(axis=1)


def gsm8k_is_right(llm: LLM, items: list[Item], examples: list[Item]) -> np.ndarray:
    prefix = "".join(map(solved, examples))
    params = SamplingParams(temperature=0, max_tokens=256, stop=["Question:"])
    outputs = llm.generate([prefix + asked(item) for item in items], params, use_tqdm=False)
    answers = np.array([final_number(output.outputs[0].text) for output in outputs])
    return answers == [final_number(item["answer"]) for item in items]


def percent(is_right: np.ndarray) -> str:
    """With its standard error."""
    if not len(is_right):
        return ""
    return f"{100 * is_right.mean():.1f} ± {100 * is_right.std() / len(is_right) ** 0.5:.1f}"


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--settings", choices=SETTINGS, nargs="+", default=list(SETTINGS)[:3])
    parser.add_argument("--solutions", type=int, default=24, help="items for the logprob error")
    parser.add_argument("--mmlu", type=int, help="items, if not all")
    parser.add_argument("--gsm8k", type=int, help="items, if not all")
    options.add_engine_options(parser)
    args = parser.parse_args(argv)

    mmlu = spread(read(args.data / "mmlu" / "test.jsonl"), args.mmlu)
    gsm8k = read(args.data / "gsm8k" / "test.jsonl")
    examples = gsm8k[-SHOTS:]
    texts, expected = reference(args.model, gsm8k[: args.solutions])
    gsm8k = spread(gsm8k[:-SHOTS], args.gsm8k)
    print(f"{len(expected)} logprobs, {len(mmlu)} items of MMLU, {len(gsm8k)} of GSM8K")
    columns = ["FP8", "Mean error", "99th percentile", "Perplexity", "MMLU", "Same choice", "GSM8K"]
    print("|", " | ".join([*columns, "Seconds"]), "|")
    first_choices = None
    for name in args.settings:
        start = time.perf_counter()
        given = options.engine_options(args)
        with LLM(args.model, **SIZES | SETTINGS[name] | given) as llm:
            logprobs = logprobs_of(llm, texts)
            choices = mmlu_choices(llm, mmlu)
            solves = gsm8k_is_right(llm, gsm8k, examples)
        errors = np.abs(logprobs - expected)
        first_choices = choices if first_choices is None else first_choices
        row = [
            name,
            f"{errors.mean():.4f}",
            f"{np.quantile(errors, 0.99):.3f}",
            f"{np.exp(-logprobs.mean()):.3f}",
            percent(choices == [item["answer"] for item in mmlu]),
            percent(choices == first_choices),
            percent(solves),
            f"{time.perf_counter() - start:.0f}",
        ]
        print("|", " | ".join(row), "|", flush=True)
    print(f"transformers' perplexity is {np.exp(-expected.mean()):.3f}")


if __name__ == "__main__":
    main()
