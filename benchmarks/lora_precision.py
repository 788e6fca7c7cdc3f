"""How much of a small LoRA update reaches the logprobs in bfloat16, merged and unmerged.

The update is one step of Adam towards the model's own samples, as in RL. Its gain is the rise in
their mean logprob. The error is the mean distance of a token's logprob from PEFT's in float32.

python benchmarks/lora_precision.py [MODEL]
"""

from __future__ import annotations

import argparse
import tempfile
from typing import Any

import numpy as np
import peft
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from jaxserve import LLM, LoRARequest

SAMPLES = 8
TOKENS = 128
LEARNING_RATES = (1e-6, 1e-5, 1e-4)
OPTIONS: dict[str, Any] = dict(
    dtype="bfloat16",
    max_model_len=256,
    max_num_seqs=SAMPLES,
    max_num_batched_tokens=256,
    enable_prefix_caching=False,
    enable_lora=True,
)


def peft_logprobs(model: Any, ids: torch.Tensor) -> torch.Tensor:
    """[SAMPLES, TOKENS]"""
    table = model(input_ids=ids).logits[:, -TOKENS - 1 : -1].float().log_softmax(-1)
    return table.gather(2, ids[:, -TOKENS:, None])[..., 0]


def engine_logprobs(llm: LLM, ids: torch.Tensor, request: LoRARequest | None = None) -> np.ndarray:
    contexts = ids[:, :-TOKENS].tolist()
    samples = ids[:, -TOKENS:].tolist()
    scores = llm.score_continuations(contexts, samples, use_tqdm=False, lora_request=request)
    return np.array([score.logprobs for score in scores])


def report(name: str, folder: str) -> None:
    torch.manual_seed(0)
    base = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32)
    prompt = AutoTokenizer.from_pretrained(name)(
        ["Once upon a time"] * SAMPLES, return_tensors="pt"
    )
    ids = base.generate(**prompt, do_sample=True, min_new_tokens=TOKENS, max_new_tokens=TOKENS)
    config = peft.LoraConfig(r=16, lora_alpha=32, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    before = peft_logprobs(model, ids)
    before.mean().backward()

    llm = LLM(name, **OPTIONS)
    exact_base = before.detach().numpy()
    engine_base = engine_logprobs(llm, ids)
    print(f"without an adapter: error {np.abs(engine_base - exact_base).mean():.4f}")
    for number, rate in enumerate(LEARNING_RATES, start=1):
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                if "lora_B" in key:  # It starts at zero, and Adam's first step is a sign.
                    parameter.copy_(rate * parameter.grad.sign())
            exact = peft_logprobs(model, ids).numpy()
        model.save_pretrained(folder)
        found = {"unmerged": engine_logprobs(llm, ids, LoRARequest("step", number, folder))}
        llm.merge_lora(folder)
        found["merged"] = engine_logprobs(llm, ids)
        llm.merge_lora(None)

        print(f"learning rate {rate:g}: PEFT gains {(exact - exact_base).mean():.4f}")
        for way, logprobs in found.items():
            gain = (logprobs - engine_base).mean()
            error = np.abs(logprobs - exact).mean()
            print(f"  {way:<8}  gain {gain:7.4f}  error {error:.4f}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    with tempfile.TemporaryDirectory() as scratch:
        report(parser.parse_args().model, scratch)
