"""Times a GRPO rollout without LoRA, and with its prompts spread over several unmerged adapters.

python benchmarks/lora.py [--shape 7b] [--adapters 4] [--rank 16]
"""

from __future__ import annotations

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import save_file
from shapes import SHAPES, random_llm

from jaxserve import LLM, LoRARequest, SamplingParams

ROLLOUT: dict[str, Any] = dict(
    n=8, top_k=50, top_p=0.9, logprobs=0, ignore_eos=True, detokenize=False
)
OPTIONS: dict[str, Any] = dict(max_model_len=8192, gpu_memory_utilization=0.85)


def save_adapter(folder: Path, shape: str, rank: int, number: int) -> LoRARequest:
    """Random factors for every projection, as PEFT would save them."""
    width, inner, layers, heads, kv_heads, *_ = SHAPES[shape].values()
    keys = width // heads * kv_heads
    modules = {  # outputs and inputs
        "self_attn.q_proj": (width, width),
        "self_attn.k_proj": (keys, width),
        "self_attn.v_proj": (keys, width),
        "self_attn.o_proj": (width, width),
        "mlp.gate_proj": (inner, width),
        "mlp.up_proj": (inner, width),
        "mlp.down_proj": (width, inner),
    }
    rng = np.random.default_rng(number)
    tensors = {}
    for layer in range(layers):
        for module, (outputs, inputs) in modules.items():
            name = f"base_model.model.model.layers.{layer}.{module}"
            for side, size in (("A", (rank, inputs)), ("B", (outputs, rank))):
                tensors[f"{name}.lora_{side}.weight"] = rng.standard_normal(size, np.float32) / 100
    folder.mkdir()
    save_file(tensors, folder / "adapter_model.safetensors")
    (folder / "adapter_config.json").write_text(json.dumps({"r": rank, "lora_alpha": rank}))
    return LoRARequest(folder.name, number, folder)


def rate(llm: LLM, adapters: list[Any], shrink: int) -> float:
    """Tokens a second, in the better of two rollouts after a short one to warm up."""
    rng = np.random.default_rng(0)
    each = [adapters[index % len(adapters)] for index in range(32)]
    rates = []
    for tokens in (2, 512 // shrink, 512 // shrink):
        prompts = rng.integers(1000, size=(32, 1024 // shrink)).tolist()
        params = SamplingParams(max_tokens=tokens, **ROLLOUT)
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False, lora_request=each)
        rates.append(32 * params.n * tokens / (time.perf_counter() - start))
    return max(rates[1:])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shape", choices=SHAPES, default="7b")
    parser.add_argument("--adapters", type=int, default=4)
    parser.add_argument("--rank", type=int, default=16)
    args = parser.parse_args()
    shrink = 64 if args.shape == "tiny" else 1

    with random_llm(args.shape, **OPTIONS) as llm:
        plain = rate(llm, [None], shrink)
    print(f"without enable_lora: {plain:.0f} tokens/s", flush=True)

    lora = dict(enable_lora=True, max_loras=args.adapters, max_lora_rank=args.rank)
    with tempfile.TemporaryDirectory() as root, random_llm(args.shape, **OPTIONS, **lora) as llm:
        numbers = range(1, args.adapters + 1)
        adapters = [save_adapter(Path(root, str(n)), args.shape, args.rank, n) for n in numbers]
        adapted = rate(llm, adapters, shrink)
    label = f"{args.adapters} adapters of rank {args.rank}"
    print(f"{label}: {adapted:.0f} tokens/s, {adapted / plain:.2f} of that")


if __name__ == "__main__":
    main()
