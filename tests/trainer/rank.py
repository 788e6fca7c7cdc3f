"""One rank of a trainer under torchrun: `rank.py MODEL OUTPUT`."""

import json
import sys
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

from jaxserve import LLM, SamplingParams
from tests.engines import ROOMY, id_prompt


def total(value):
    summed = torch.tensor([value], dtype=torch.float64)
    dist.all_reduce(summed)
    return summed.item()


def best_logprob(llm):
    params = SamplingParams(temperature=0, max_tokens=1, logprobs=0)
    return llm.generate(id_prompt(40), params, use_tqdm=False)[0].outputs[0].cumulative_logprob


if __name__ == "__main__":
    model, output = map(Path, sys.argv[1:])
    dist.init_process_group("gloo")
    rank, sums = dist.get_rank(), []
    for builders in ([0], [0, 1]):
        llm = LLM(model, **ROOMY) if rank in builders else None
        sums.append(total(best_logprob(llm) if llm else 0.0))
    llm.save_checkpoint(output / f"saved-{rank}")
    llm.sleep()
    sums.append(total(1.0))
    llm.wake_up()
    sums.append(total(best_logprob(llm)))
    found = dict(sums=sums, children=len(psutil.Process().children()))
    (output / f"{rank}.json").write_text(json.dumps(found))
    dist.destroy_process_group()
