"""`jaxserve chat`"""

from __future__ import annotations

import argparse
import asyncio
import contextlib
import sys
from typing import TYPE_CHECKING

from jaxserve.cli import options
from jaxserve.errors import EngineError
from jaxserve.sampling_params import SamplingParams
from jaxserve.text.template import read_template

if TYPE_CHECKING:
    from jaxserve.async_llm import AsyncLLM


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=options.DEFAULT_MODEL, help="hub name or folder")
    parser.add_argument("--system-prompt", help="the conversation's first message")
    parser.add_argument("--chat-template", help="a Jinja template, or its file")
    options.add_sampling_options(parser)
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    from jaxserve.async_llm import AsyncLLM

    params = options.sampling_params(args, max_tokens=512)
    template = None if args.chat_template is None else read_template(args.chat_template)
    scored = params.logprobs is not None or params.prompt_logprobs is not None
    if params.n != 1 or not params.detokenize or scored:
        raise ValueError("a chat shows one text: --n, --no-detokenize and logprobs do not apply")
    opening = [{"role": "system", "content": args.system_prompt}] if args.system_prompt else []
    messages = list(opening)
    interactive = sys.stdin.isatty()
    with AsyncLLM(args.model, **options.engine_options(args)) as llm:
        if interactive:
            with contextlib.suppress(ImportError):
                import readline  # noqa: F401  (gives `input` editing and history)
            print("/reset starts afresh, Ctrl-C cuts an answer short, and Ctrl-D leaves.")
        while (line := _read("> " if interactive else "")) is not None:
            if line == "/reset":
                messages = list(opening)
            elif line:
                messages += [
                    {"role": "user", "content": line},
                    {"role": "assistant", "content": ""},
                ]
                try:
                    asyncio.run(_answer(llm, messages, params, template))
                except (KeyboardInterrupt, ValueError) as error:
                    if not interactive:
                        raise
                    if isinstance(error, ValueError):  # such as a conversation grown too long
                        del messages[-2:]
                        print(f"jaxserve: {error}", end="", file=sys.stderr, flush=True)
                print(flush=True)


def _read(prompt: str) -> str | None:
    try:
        return input(prompt).strip()
    except EOFError:
        return None


async def _answer(
    llm: AsyncLLM, messages: list[dict[str, str]], params: SamplingParams, template: str | None
) -> None:
    """Prints the answer as it comes, and writes it into the last message."""
    prompt = await llm.chat_prompt(messages[:-1], chat_template=template)
    async for output in llm.generate(prompt, params, delta=True):
        for sample in output.outputs:
            if sample.finish_reason == "error":
                raise EngineError(sample.stop_reason)
            messages[-1]["content"] += sample.text
            print(sample.text, end="", flush=True)
