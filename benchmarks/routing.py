"""Counts the experts that a step of a rollout touches, in each layer.

python benchmarks/routing.py MODEL [--tokens 64] [--load-format dummy] [engine flags]
"""

import argparse

import numpy as np

from jaxserve import LLM, SamplingParams
from jaxserve.cli import options

PROMPTS, SAMPLES, LENGTH = 32, 8, 128


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--tokens", type=int, default=64)
    options.add_engine_options(parser)
    args = parser.parse_args()

    llm = LLM(args.model, **options.engine_options(args) | {"enable_return_routed_experts": True})
    prompts = np.random.default_rng(0).integers(llm.model_config.vocab_size, size=(PROMPTS, LENGTH))
    params = SamplingParams(n=SAMPLES, top_k=50, top_p=0.9, max_tokens=args.tokens, ignore_eos=True)
    outputs = llm.generate(prompts.tolist(), params, use_tqdm=False)
    routed = np.array([sample.routed_experts for output in outputs for sample in output.outputs])
    # A row for each step and layer, with all samples' choices. A layer without experts has zeros.
    choices = routed[:, LENGTH:].transpose(1, 2, 0, 3).reshape(-1, len(routed) * routed.shape[3])
    loads = [np.unique(row, return_counts=True)[1] for row in choices if row.any()]
    touched = [len(load) for load in loads]
    busiest = np.mean([load.max() for load in loads])
    print(
        f"{len(routed)} samples touch {np.mean(touched):.1f} experts, and {min(touched)} at least"
    )
    print(f"The busiest has {busiest:.1f} of them")


if __name__ == "__main__":
    main()
