"""Rollouts from groups of ranks, each rank with one device and prompts of its own.

pip install torch
torchrun --nproc-per-node 3 examples/torchrun_rollouts.py
torchrun --nproc-per-node 8 examples/torchrun_rollouts.py --model Qwen/Qwen2.5-7B-Instruct --size 4
"""

import argparse

import torch.distributed as dist

from jaxserve import LLM, SamplingParams


def main() -> None:
    parser = argparse.ArgumentParser()
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--size", type=int, default=3, help="ranks in a group")
    args = parser.parse_args()

    dist.init_process_group("gloo")
    group, _ = dist.new_subgroups(args.size)
    llm = LLM(
        args.model,
        tensor_parallel_size=args.size,
        distributed_executor_backend="external_launcher",
        max_model_len=256,
    )

    # The ranks of a group must make the same call, so they pool their prompts first.
    prompts = [""] * args.size
    dist.all_gather_object(prompts, f"{dist.get_rank() + 2} is a number that", group)
    outputs = llm.generate(prompts, SamplingParams(n=4, max_tokens=12), use_tqdm=False)
    own = outputs[dist.get_rank(group)]
    print(dist.get_rank(), own.prompt, [sample.text for sample in own.outputs])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
