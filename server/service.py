"""The work behind the routes: from a checked body to a response."""

from __future__ import annotations

import asyncio
import logging
import time
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException
from starlette.responses import Response

from jaxserve.async_llm import AsyncLLM, off_loop
from jaxserve.sampling_params import BeamSearchParams, SamplingParams
from jaxserve.server import media
from jaxserve.server.capacity import Ticket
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
from jaxserve.server.sending import Outputs, answer
from jaxserve.server.settings import MAX_PROMPTS, Settings
from jaxserve.text.codec import Codec
from jaxserve.validation import MAX_MESSAGES, check_count, check_token_ids

logger = logging.getLogger(__name__)


class Service:
    def __init__(self, llm: AsyncLLM, settings: Settings) -> None:
        self.llm = llm
        self.settings = settings
        model = llm.model_config
        self.vocab_size = model.vocab_size
        self.max_pixels = llm.engine_config.max_image_pixels if model.vision else None
        self.created = int(time.time())
        recommended = vars(llm.get_default_sampling_params())
        standard = vars(SamplingParams())
        self.defaults = {
            name: recommended[name]
            for name in SAMPLING_FIELDS
            if settings.checkpoint_defaults and recommended[name] != standard[name]
        }
        self._loras = {lora.name: lora for lora in settings.loras}
        with ThreadPoolExecutor(1) as pool:  # The caller's thread may have a loop running.
            for lora in settings.loras:
                pool.submit(asyncio.run, llm.add_lora(lora)).result()

    async def complete(self, body: CompletionBody, ticket: Ticket) -> Response:
        self.check_model(body.model)
        given: list[Any] = body.prompt if isinstance(body.prompt, list) else [body.prompt]
        if not given or isinstance(given[0], int):
            given = [given]
        if len(given) > MAX_PROMPTS:
            raise ValueError(f"prompt: a request may hold {MAX_PROMPTS}; got {len(given)}")
        params = await ticket.run(
            lambda: engine_params(body, self.defaults, structured_outputs(body))
        )
        ticket.hold_sequences(len(given) * body.n)
        if isinstance(given[0], str) and not body.add_special_tokens:
            must_fit = body.truncate_prompt_tokens is None
            given = [await off_loop(self._encode_bare, text, must_fit) for text in given]
        key = "prompt" if isinstance(given[0], str) else "prompt_token_ids"
        reply = CompletionReply(body, self.reply_name(body.model), self.llm.codec)
        outputs = await self.submit([{key: prompt} for prompt in given], params, reply, ticket)
        return await answer(outputs, reply)

    def _encode_bare(self, text: str, must_fit: bool) -> np.ndarray:
        ids = self._codec().encode_prompt(
            "prompt", text, add_special_tokens=False, must_fit=must_fit
        )
        return np.array(ids, np.int32)

    async def chat(self, body: ChatBody, ticket: Ticket) -> Response:
        self.check_model(body.model)
        ticket.hold_sequences(body.n)
        output = await ticket.run(structured_outputs, body)
        parser = self.llm.engine_config.reasoning_parser
        chat = await off_loop(chat_format, body, output, self._codec(), self.settings, parser)
        params = engine_params(body, self.defaults, chat.output)
        chat.apply(params)
        reply = ChatReply(body, self.reply_name(body.model), chat)
        must_fit = body.truncate_prompt_tokens is None
        prompts = [await self._chat_prompt(body, ticket, must_fit)]
        outputs = await self.submit(prompts, params, reply, ticket)
        del prompts  # The engine has the images resized, so their files need not wait too.
        return await answer(outputs, reply)

    async def tokenize(self, body: TokenizeBody, ticket: Ticket) -> Response:
        self.check_model(body.model)
        ticket.hold_sequences(1)
        if (body.prompt is None) == (not body.messages):
            raise ValueError("prompt: send either this or messages")
        if body.prompt is None:
            if "add_special_tokens" in body.model_fields_set and body.add_special_tokens:
                raise ValueError("add_special_tokens: with messages, the template writes them")
            ids = await self._expanded(await self._chat_prompt(body, ticket, must_fit=False))
        else:
            for name, field in Conversation.model_fields.items():
                if getattr(body, name) != field.default:
                    raise ValueError(f"{name}: this applies to messages, not to a prompt")
            encode = self._codec().encode_prompt
            ids = await off_loop(
                encode, "prompt", body.prompt, body.add_special_tokens, must_fit=False
            )
        content = {"count": len(ids), "max_model_len": self.llm.max_model_len, "tokens": ids}
        return await _whole(content, ticket)

    async def _expanded(self, prompt: Json) -> list[int]:
        """The ids that the model reads: a template writes one for an image, which takes many."""
        if prompt.keys().isdisjoint(("multi_modal_data", "mm_processor_kwargs")):
            return list(prompt["prompt_token_ids"])  # it may be longer than max_model_len
        return await self.llm.tokenize(prompt)

    async def detokenize(self, body: DetokenizeBody, ticket: Ticket) -> Response:
        self.check_model(body.model)
        codec = self._codec()
        check_count("tokens", len(body.tokens), codec.max_ids)
        size = max(codec.size, self.vocab_size)
        ids = await ticket.run(check_token_ids, "tokens", body.tokens, size)
        text = await off_loop(codec.decode, ids, skip_special_tokens=False)
        return await _whole({"prompt": text}, ticket)

    def models(self) -> list[Json]:
        common = {"object": "model", "created": self.created, "owned_by": "jaxserve"}
        sizes = {"max_model_len": self.llm.max_model_len, "vocab_size": self.vocab_size}
        names = self.settings.model_names
        bases = [{"id": name, **common, **sizes} for name in names]
        return bases + [{**bases[0], "id": name, "parent": names[0]} for name in self._loras]

    def model(self, name: str) -> Json:
        self.check_model(name, required=True)
        return next(model for model in self.models() if model["id"] == name)

    def reply_name(self, name: str | None) -> str:
        return name if name in self._loras else self.settings.model_names[0]

    def check_model(self, name: str | None, required: bool = False) -> None:
        names = [*self.settings.model_names, *self._loras]
        if (name or required) and name not in names:
            served = ", ".join(names)
            raise HTTPException(404, f"model: {name!r:.200} is not served here; use {served}")

    def _codec(self) -> Codec:
        if self.llm.codec is None:
            raise ValueError("this server runs without a tokenizer, and takes only token ids")
        return self.llm.codec

    async def _chat_prompt(self, body: Conversation, ticket: Ticket, must_fit: bool) -> Json:
        check_count("messages", len(body.messages), MAX_MESSAGES)
        messages = await ticket.run(_take_messages, body)
        await media.load_images(messages, self.settings, self.max_pixels, ticket)
        if body.chat_template_kwargs and not must_fit:
            await ticket.wait_to_prepare(0)  # a template may repeat them into a very long text
        prompt = await self.llm.chat_prompt(
            messages,
            must_fit=must_fit,
            tools=[tool.as_given() for tool in body.tools or ()] or None,
            chat_template=self.settings.chat_template,
            chat_template_kwargs=_template_variables(body),
            add_generation_prompt=body.add_generation_prompt,
            continue_final_message=body.continue_final_message,
            mm_processor_kwargs=body.mm_processor_kwargs,
        )
        return dict(prompt)

    async def submit(
        self,
        prompts: list[Json],
        params: SamplingParams | BeamSearchParams,
        reply: Reply,
        ticket: Ticket,
    ) -> Outputs:
        """Whatever can be refused is refused here, before the first byte of a stream."""
        body = reply.body
        if body.cache_salt is not None:
            prompts = [{**prompt, "cache_salt": body.cache_salt} for prompt in prompts]
        if self.settings.log_requests:
            await ticket.run(_log, reply.head["id"], prompts, params)
        lora = self._loras.get(body.model or "")
        outputs = await self.llm.submit(prompts, params, lora_request=lora)
        ticket.exits.enter_context(outputs)
        ticket.prepared(outputs.prompt_bytes + _grammar_bytes(params))
        return outputs


def _grammar_bytes(params: SamplingParams | BeamSearchParams) -> int:
    """About what a compiled grammar takes, by measurements of JSON schemas."""
    form = params.structured_outputs if isinstance(params, SamplingParams) else None
    return 2**16 + 64 * len(str(form)) if form else 0


def _log(name: str, prompts: list[Json], params: SamplingParams | BeamSearchParams) -> None:
    shown = [
        {key: prompt[key] for key in prompt if key != "multi_modal_data"} for prompt in prompts
    ]
    logger.info("%s: %r with %r", name, shown, params)


def _take_messages(body: Conversation) -> list[Json]:
    """The body is kept until the reply ends, so it gives up its messages and their images."""
    messages = [message.model_dump(exclude_unset=True) for message in body.messages]
    body.messages = []
    return messages


async def _whole(content: Json, ticket: Ticket) -> Response:
    response = Response(await ticket.run(to_json, content), media_type="application/json")
    ticket.prepared(len(response.body))
    return response


def _template_variables(body: Conversation) -> Json:
    variables: Json = {}
    if body.reasoning_effort is not None:
        variables["reasoning_effort"] = body.reasoning_effort
        variables["enable_thinking"] = body.reasoning_effort != "none"
    return variables | (body.chat_template_kwargs or {})
