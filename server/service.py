"""The work behind the routes: from a checked body to a response."""

from __future__ import annotations

import asyncio
import itertools
import logging
import time
from collections.abc import AsyncIterator, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response, StreamingResponse

from jaxserve.async_llm import AsyncLLM
from jaxserve.sampling_params import BeamSearchParams, SamplingParams
from jaxserve.server import errors, media
from jaxserve.server.chat import chat_format
from jaxserve.server.params import SAMPLING_FIELDS, engine_params, structured_outputs
from jaxserve.server.protocol import (
    ChatBody,
    CompletionBody,
    Conversation,
    DetokenizeBody,
    TokenizeBody,
)
from jaxserve.server.replies import ChatReply, CompletionReply, Json, Reply, to_json
from jaxserve.server.settings import MAX_PROMPTS, Settings
from jaxserve.text.codec import Codec
from jaxserve.validation import check_token_ids

logger = logging.getLogger(__name__)
_BLOCK = 2**18


class Service:
    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        model = llm.model_config
        self.vocab_size = model.vocab_size
        self.max_pixels = llm.engine_config.max_image_pixels if model.vision else None
        self.queued = 0  # sequences of the requests that are being answered
        self.created = int(time.time())
        recommended = vars(llm.get_default_sampling_params())
        standard = vars(SamplingParams())
        self.defaults = {
            name: recommended[name]
            for name in SAMPLING_FIELDS
            if settings.checkpoint_defaults and recommended[name] != standard[name]
        }

    async def complete(self, body: CompletionBody, exits: ExitStack) -> Response:
        self._check_model(body.model)
        given: list[Any] = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        if not given or isinstance(given[0], int):
            given = [given]
        if len(given) > MAX_PROMPTS:
            raise ValueError(f"prompt: a request may hold {MAX_PROMPTS}; got {len(given)}")
        params = engine_params(body, self.defaults, structured_outputs(body))
        exits.enter_context(self._reserve(len(given) * body.n))
        if isinstance(given[0], str):
            self._check_length("prompt", max(map(len, given)))
        if isinstance(given[0], str) and not body.add_special_tokens:
            given = await asyncio.to_thread(lambda: [self._codec().encode(t, False) for t in given])
        key = "prompt" if isinstance(given[0], str) else "prompt_token_ids"
        reply = CompletionReply(body, self.settings.model_names[0], self.llm.codec)
        return await self._answer([{key: prompt} for prompt in given], params, reply, exits)

    async def chat(self, body: ChatBody, exits: ExitStack) -> Response:
        self._check_model(body.model)
        exits.enter_context(self._reserve(body.n))
        output = structured_outputs(body)
        parser = self.llm.engine_config.reasoning_parser
        chat = await asyncio.to_thread(
            chat_format, body, output, self._codec(), self.settings, parser
        )
        params = engine_params(body, self.defaults, chat.output)
        chat.apply(params)
        reply = ChatReply(body, self.settings.model_names[0], chat)
        return await self._answer([await self._chat_prompt(body)], params, reply, exits)

    async def tokenize(self, body: TokenizeBody, exits: ExitStack) -> Json:
        self._check_model(body.model)
        exits.enter_context(self._reserve(1))
        if (body.prompt is None) == (not body.messages):
            raise ValueError("prompt: send either this or messages")
        if body.prompt is None:
            if "add_special_tokens" in body.model_fields_set and body.add_special_tokens:
                raise ValueError("add_special_tokens: with messages, the template writes them")
            ids = await self._expanded(await self._chat_prompt(body))
        else:
            for name, field in Conversation.model_fields.items():
                if getattr(body, name) != field.default:
                    raise ValueError(f"{name}: this applies to messages, not to a prompt")
            self._check_length("prompt", len(body.prompt))
            ids = await asyncio.to_thread(
                self._codec().encode, body.prompt, body.add_special_tokens
            )
        return {"count": len(ids), "max_model_len": self.llm.max_model_len, "tokens": ids}

    async def _expanded(self, prompt: Json) -> list[int]:
        """The ids that the model reads: a template writes one for an image, which takes many."""
        if prompt.keys().isdisjoint(("multi_modal_data", "mm_processor_kwargs")):
            return list(prompt["prompt_token_ids"])  # it may be longer than max_model_len
        return await self.llm.tokenize(prompt)

    def detokenize(self, body: DetokenizeBody) -> Json:
        self._check_model(body.model)
        ids = check_token_ids("tokens", body.tokens, max(self._codec().size, self.vocab_size))
        return {"prompt": self._codec().decode(ids, skip_special_tokens=False)}

    def models(self) -> list[Json]:
        common = {"object": "model", "created": self.created, "owned_by": "jaxserve"}
        sizes = {"max_model_len": self.llm.max_model_len, "vocab_size": self.vocab_size}
        return [{"id": name, **common, **sizes} for name in self.settings.model_names]

    def model(self, name: str) -> Json:
        self._check_model(name, required=True)
        return self.models()[self.settings.model_names.index(name)]

    def _check_model(self, name: str | None, required: bool = False) -> None:
        if (name or required) and name not in self.settings.model_names:
            served = ", ".join(self.settings.model_names)
            raise HTTPException(404, f"model: {name!r:.200} is not served here; use {served}")

    def _check_length(self, field: str, characters: int) -> None:
        """Tokenizing takes far more memory than the text, so a hopeless one is refused unread."""
        limit = max(2**20, 64 * self.llm.max_model_len)
        if characters > limit:
            raise ValueError(f"{field} may be {limit} characters long; got {characters}")

    def _codec(self) -> Codec:
        if self.llm.codec is None:
            raise ValueError("this server runs without a tokenizer, and takes only token ids")
        return self.llm.codec

    @contextmanager
    def _reserve(self, count: int) -> Iterator[None]:
        """Held until the reply has been sent, so that slow readers count against the limit."""
        count = max(count, 1)
        limit = self.settings.max_queued_sequences
        if count > limit:
            raise ValueError(f"n: a request may ask for {limit} choices in all; got {count}")
        if self.queued + count > limit:
            message = f"the queue of {limit} sequences is full; try again later"
            raise HTTPException(429, message, {"Retry-After": "1"})
        self.queued += count
        try:
            yield
        finally:
            self.queued -= count

    async def _chat_prompt(self, body: Conversation) -> Json:
        messages = [message.model_dump(exclude_unset=True) for message in body.messages]
        await media.load_images(messages, self.settings, self.max_pixels)
        self._check_length("messages", len(repr((messages, body.tools))))
        prompt = await self.llm.chat_prompt(
            messages,
            tools=[tool.as_given() for tool in body.tools or ()] or None,
            chat_template=self.settings.chat_template,
            chat_template_kwargs=_template_variables(body),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            mm_processor_kwargs=body.mm_processor_kwargs,
        )
        return dict(prompt)

    async def _answer(
        self,
        prompts: list[Json],
        params: SamplingParams | BeamSearchParams,
        reply: Reply,
        exits: ExitStack,
    ) -> Response:
        """Whatever can be refused is refused here, before the first byte of a stream."""
        body = reply.body
        if body.cache_salt is not None:
            prompts = [{**prompt, "cache_salt": body.cache_salt} for prompt in prompts]
        if self.settings.log_requests:
            logger.info("%s: %r with %r", reply.head["id"], prompts, params)
        outputs = exits.enter_context(await self.llm.submit(prompts, params))
        if body.stream:
            headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
            return StreamingResponse(_events(outputs, reply), 200, headers, "text/event-stream")
        pieces = reply.whole({index: output async for index, output in outputs})
        first = await asyncio.to_thread(_next_block, pieces)
        if len(first) < _BLOCK:
            return Response(first, media_type="application/json")
        return StreamingResponse(
            _blocks(itertools.chain([first], pieces)), 200, None, "application/json"
        )


def _template_variables(body: Conversation) -> Json:
    variables: Json = {}
    if body.reasoning_effort is not None:
        variables["reasoning_effort"] = body.reasoning_effort
        variables["enable_thinking"] = body.reasoning_effort != "none"
    return variables | (body.chat_template_kwargs or {})


async def _events(outputs: AsyncIterator[tuple[int, Any]], reply: Reply) -> AsyncIterator[str]:
    try:
        async for index, output in outputs:
            chunks = reply.chunks(index, output)
            if reply.is_small(output):
                yield "".join(chunks)
            else:
                async for block in _blocks(chunks):
                    yield block
        yield reply.last_chunks()
    except Exception as error:
        if not isinstance(error, errors.EXPECTED):
            logger.exception("A stream failed")
        yield f"data: {to_json(errors.describe(error)[1])}\n\ndata: [DONE]\n\n"


async def _blocks(pieces: Iterator[str]) -> AsyncIterator[str]:
    """Long text, made off the event loop and no faster than the client reads it."""
    while block := await asyncio.to_thread(_next_block, pieces):
        yield block


def _next_block(pieces: Iterator[str]) -> str:
    block = ""
    while len(block) < _BLOCK and (piece := next(pieces, None)):
        block += piece
    return block
