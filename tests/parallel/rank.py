"""One rank of a launch: `rank.py SCENARIO MODEL NEW_WEIGHTS OUTPUT_FOLDER`."""

import json
import os
import sys
import time
from pathlib import Path

from jaxserve import LLM, SamplingParams
from jaxserve.errors import EngineDeadError
from tests.engines import TIGHT, id_prompt

OPTIONS = dict(TIGHT, max_num_batched_tokens=4, devices="cpu", skip_tokenizer_init=True)
PARAMS = SamplingParams(n=4, max_tokens=20, ignore_eos=True, logprobs=0)


def rollouts(llm, group, seed):
    prompts = [id_prompt(30, seed=2 * group + index) for index in range(2)]
    outputs = llm.generate(prompts, SamplingParams(**vars(PARAMS) | dict(seed=seed)), False)
    samples = [sample for output in outputs for sample in output.outputs]
    return dict(
        tokens=[sample.token_ids for sample in samples],
        logprobs=[sample.logprobs.values.tolist() for sample in samples],
    )


def train(llm, group, new):
    """Rollouts before and after an update. The groups work on different prompts."""
    before = rollouts(llm, group, seed=1)
    llm.sleep(2)
    llm.wake_up(["weights"])
    llm.load_weights(new)
    llm.sleep(1)
    llm.wake_up()
    return [before, rollouts(llm, group, seed=2)]


def main(scenario, model, new, folder):
    rank = int(os.environ["RANK"])
    llm = LLM(
        model,
        tensor_parallel_size=2,
        distributed_executor_backend="external_launcher",
        distributed_port=int(os.environ["TEST_PORT"]),
        distributed_timeout_seconds=int(os.environ["TEST_TIMEOUT"]),
        **OPTIONS,
    )
    if scenario == "die":

        def die(tokens, logits):
            if rank == 1 and len(tokens) == 3:
                os.kill(os.getpid(), 9)
            return logits

        llm.generate(id_prompt(1), SamplingParams(ignore_eos=True, logits_processors=[die]), False)
        time.sleep(600)

    found = dict(seeded=train(llm, rank // 2, new), unseeded=rollouts(llm, 0, seed=None))
    found["preemptions"] = llm.stats().preemptions
    try:
        llm.llm_engine.add_request("a", id_prompt(8), PARAMS)
    except ValueError as error:
        found["refusal"] = str(error)
    if rank < 2:
        llm.save_checkpoint(Path(folder, "saved"))
    try:
        if rank == 3:
            llm.reset_prefix_cache()
        llm.generate(id_prompt(8, seed=int(rank == 1)), PARAMS, False)
    except EngineDeadError as error:
        found["error"] = str(error)
    llm.close()
    Path(folder, f"{rank}.json").write_text(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
