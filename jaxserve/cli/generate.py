"""`jaxserve generate PROMPT`"""

from __future__ import annotations

import argparse
import dataclasses
import json
from typing import Any

import numpy as np

from jaxserve import EngineError, Logprobs
from jaxserve.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt")
    parser.add_argument("--model", default=options.DEFAULT_MODEL, help="hub name or folder")
    parser.add_argument("--chat", action="store_true", help="send the prompt as a user's message")
    parser.add_argument(
        "--json", action="store_true", help="print the whole output; implied by asking for logprobs"
    )
    options.add_sampling_options(parser)
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    from jaxserve.llm import LLM

    params = options.sampling_params(args, max_tokens=64)
    with LLM(args.model, **options.engine_options(args)) as llm:
        if args.chat:
            (output,) = llm.chat([{"role": "user", "content": args.prompt}], params, use_tqdm=False)
        else:
            (output,) = llm.generate(args.prompt, params, use_tqdm=False)
    for sample in output.outputs:
        if sample.finish_reason == "error":
            raise EngineError(sample.stop_reason)
    scored = params.logprobs is not None or params.prompt_logprobs is not None
    if args.json or scored or not params.detokenize:
        print(json.dumps(output, default=_plain, ensure_ascii=False))
    else:
        lead = "" if args.chat else args.prompt
        print("\n---\n".join(lead + sample.text for sample in output.outputs))


def _plain(value: Any) -> Any:
    if isinstance(value, Logprobs):
        return list(value)
    if isinstance(value, np.ndarray):
        return value.tolist()
    return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
