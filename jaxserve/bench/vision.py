"""A GRPO step on pictures, and its twin on text of the same lengths, to show what images cost."""

from __future__ import annotations

import math

import numpy as np

from jaxserve.bench.workloads import Outcome, Run, Workload
from jaxserve.inputs import PromptType
from jaxserve.models.vision_spec import VisionConfig
from jaxserve.sampling_params import SamplingParams

NAMES = ("vision_rollout", "vision_rollout_text")
IMAGE_SHAPE = (672, 896)  # 602,112 pixels, which are 768 tokens to Qwen
PROMPTS = 32
QUESTION_TOKENS = 64
OUTPUT_TOKENS = 512


def vision_workloads(full: Run, tower: VisionConfig) -> dict[str, Workload]:
    """In the form of `WORKLOADS`. One image is encoded here, to learn how long a prompt is."""

    def image_prompt(run: Run) -> PromptType:
        height, width = (max(1, round(side / math.sqrt(run.shrink))) for side in IMAGE_SHAPE)
        image = np.frombuffer(run.rng.bytes(height * width * 3), np.uint8)
        return {
            "prompt_token_ids": [tower.image_token_id, *run.ids(QUESTION_TOKENS)],
            "multi_modal_data": {"image": image.reshape(height, width, 3)},
        }

    def params(run: Run) -> SamplingParams:
        banned = run.llm.get_tokenizer().convert_ids_to_tokens(list(tower.reserved_token_ids))
        return run.exactly(
            OUTPUT_TOKENS, n=4, top_p=0.9, top_k=50, bad_words=banned, logprobs=0, detokenize=False
        )

    length = full.read([image_prompt(full)], SamplingParams(max_tokens=1)).tokens * full.shrink

    def with_images(run: Run) -> Outcome:
        return run.generated([image_prompt(run) for _ in range(PROMPTS)], params(run))

    def with_text(run: Run) -> Outcome:
        return run.generated(run.prompts(PROMPTS, length), params(run))

    longest = length + OUTPUT_TOKENS
    return dict(
        zip(NAMES, [Workload(with_images, longest), Workload(with_text, longest)], strict=True)
    )
