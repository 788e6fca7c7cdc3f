"""The engine's outputs in OpenAI's shapes.

These are plain dicts, as a stream makes thousands a second. A whole reply is built by the same code
as a stream whose only chunk holds everything.
"""

from __future__ import annotations

import base64
import io
import json
import time
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
from starlette.exceptions import HTTPException

from jaxserve.logprobs import Logprobs
from jaxserve.outputs import BeamSearchOutput, CompletionOutput, RequestOutput
from jaxserve.server.chat import ChatFormat, MessageReader
from jaxserve.server.protocol import ChatBody, CompletionBody, GenerationBody
from jaxserve.text.codec import Codec
from jaxserve.text.reasoning import Phase

Json = dict[str, Any]
LOWEST_LOGPROB = -9999.0  # JSON has no infinity
_CONTINUATIONS = bytes(range(0x80, 0xC0))  # the bytes of UTF-8 that start no character
to_json = json.JSONEncoder(separators=(",", ":"), allow_nan=False, check_circular=False).encode


class Reply:
    """Turns the outputs of one HTTP request into its chunks, or into its whole body."""

    id_prefix: str
    whole_object: str
    chunk_object: str

    def __init__(self, body: GenerationBody, model: str, codec: Codec | None) -> None:
        self.body = body
        self.codec = codec
        self.head = {
            "id": f"{self.id_prefix}-{body.request_id or uuid.uuid4().hex}",
            "object": self.chunk_object if body.stream else self.whole_object,
            "created": int(time.time()),
            "model": model,
        }
        options = body.stream_options
        self._final_usage = bool(options and options.include_usage)
        self._running_usage = bool(options and options.continuous_usage_stats)
        self._opening = f'data: {to_json(self.head)[:-1]},"choices":['
        self._prompts: dict[int, RequestOutput] = {}  # the first output of each
        self._begun: set[int] = set()
        self._prompt_tokens = 0
        self._cached_tokens = 0
        self._completion_tokens = 0

    def whole(self, outputs: dict[int, Any]) -> Iterator[str]:
        """The body's JSON, a choice at a time: with logprobs, all at once may not fit in memory."""
        for output in outputs.values():
            _check_succeeded(output)
        yield f'{to_json(self.head)[:-1]},"choices":['
        choices = (c for index in sorted(outputs) for c in self._choices(index, outputs[index]))
        for count, choice in enumerate(choices):
            yield f"{',' if count else ''}{to_json(choice)}"
        yield f"],{to_json({'usage': self._usage(), **self._extras()})[1:]}"

    def chunks(self, prompt_index: int, output: Any) -> Iterator[str]:
        """Server-sent events, one for each choice that has news."""
        _check_succeeded(output)
        for choice in self._choices(prompt_index, output):
            rest = f',"usage":{to_json(self._usage())}' if self._running_usage else ""
            if self._final_usage and not rest:
                rest = ',"usage":null'
            extras = self._extras()
            if extras:
                rest += f",{to_json(extras)[1:-1]}"
            yield f"{self._opening}{to_json(choice)}]{rest}}}\n\n"

    def is_small(self, output: RequestOutput | BeamSearchOutput) -> bool:
        """Whether its chunks take too little time to be worth a thread."""
        if isinstance(output, BeamSearchOutput) or output.prompt_logprobs is not None:
            return False
        if any(sample.routed_experts is not None for sample in output.outputs):
            return False
        return sum(1 + len(sample.logprobs or ()) for sample in output.outputs) <= 32

    def last_chunks(self) -> str:
        usage = f'{self._opening}],"usage":{to_json(self._usage())}}}\n\n'
        return f"{usage if self._final_usage else ''}data: [DONE]\n\n"

    def _choices(
        self, prompt_index: int, output: RequestOutput | BeamSearchOutput
    ) -> Iterator[Json]:
        if isinstance(output, BeamSearchOutput):
            output = _as_samples(output)
        if prompt_index not in self._prompts:
            self._prompts[prompt_index] = output
            self._prompt_tokens += len(output.prompt_token_ids)
            self._cached_tokens += output.num_cached_tokens
        for sample in output.outputs:
            index = prompt_index * self.body.n + sample.index
            prompt = None if index in self._begun else self._prompts[prompt_index]
            self._begun.add(index)
            self._completion_tokens += len(sample.token_ids)
            choice: Json = {
                "index": index,
                "finish_reason": sample.finish_reason,
                "stop_reason": sample.stop_reason,
            }
            if sample.finish_reason:
                choice["weight_version"] = output.weight_version
            if sample.weight_versions is not None:
                choice["weight_versions"] = [span._asdict() for span in sample.weight_versions]
            if self.body.return_token_ids:
                choice["token_ids"] = sample.token_ids
            if sample.routed_experts is not None:
                choice["routed_experts"] = npy_base64(sample.routed_experts)
            self._fill(choice, sample, prompt)
            yield choice

    def _fill(self, choice: Json, sample: CompletionOutput, prompt: RequestOutput | None) -> None:
        """Adds what is special to the route. `prompt` comes with the first piece of a choice."""
        raise NotImplementedError

    def _extras(self) -> Json:
        return {}

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": self._cached_tokens},
        }

    def _token(self, token: int) -> str:
        if self.codec is None or self.body.return_tokens_as_token_ids:
            return f"token_id:{token}"
        return self.codec.token_text(token)

    def _about_prompt(self, prompt: RequestOutput) -> Json:
        """vLLM's fields for the prompt's ids and logprobs."""
        fields: Json = {}
        if self.body.return_token_ids:
            fields["prompt_token_ids"] = prompt.prompt_token_ids
        if self.body.prompt_logprobs is not None and prompt.prompt_logprobs is not None:
            fields["prompt_logprobs"] = [
                entry
                and {
                    token: {
                        "logprob": _finite(score.logprob),
                        "rank": score.rank,
                        "decoded_token": self._token(token),
                    }
                    for token, score in entry.items()
                }
                for entry in prompt.prompt_logprobs.scan()
            ]
        return fields


class CompletionReply(Reply):
    id_prefix = "cmpl"
    whole_object = "text_completion"
    chunk_object = "text_completion"
    body: CompletionBody

    def __init__(self, body: CompletionBody, model: str, codec: Codec | None) -> None:
        super().__init__(body, model, codec)
        self._offsets: dict[int, int] = {}

    def _fill(self, choice: Json, sample: CompletionOutput, prompt: RequestOutput | None) -> None:
        choice["text"] = sample.text
        choice["logprobs"] = None
        echoed = ""
        if prompt:
            choice.update(self._about_prompt(prompt))
            if self.body.echo:
                echoed = self._prompt_text(prompt)
                choice["text"] = echoed + sample.text
        if self.body.logprobs is None:
            return
        columns: Json = {"tokens": [], "token_logprobs": [], "top_logprobs": [], "text_offset": []}
        if prompt and self.body.echo:
            end = self._add_logprobs(
                columns, prompt.prompt_token_ids, prompt.prompt_logprobs, offset=0, skip=False
            )
            # What a tokenizer puts before a text, such as BOS, is not echoed.
            added = end - len(echoed)
            if added > 0:
                columns["text_offset"] = [max(0, at - added) for at in columns["text_offset"]]
        offset = self._offsets.get(choice["index"], len(echoed))
        skip = self.body.skip_special_tokens
        offset = self._add_logprobs(columns, sample.token_ids, sample.logprobs, offset, skip)
        choice["logprobs"] = columns
        self._offsets[choice["index"]] = offset

    def _prompt_text(self, prompt: RequestOutput) -> str:
        if prompt.prompt is not None or self.codec is None:
            return prompt.prompt or ""
        return self.codec.decode(prompt.prompt_token_ids, skip_special_tokens=False)

    def _add_logprobs(
        self, columns: Json, tokens: list[int], logprobs: Logprobs | None, offset: int, skip: bool
    ) -> int:
        """Returns the text's offset after these tokens. With `skip`, special ones have no text."""
        entries = logprobs.scan() if logprobs else [None] * len(tokens)
        for token, entry in zip(tokens, entries, strict=True):
            top: dict[str, float] = {}
            # Best first: of tokens that read alike, clients must see the likeliest.
            for other, score in sorted((entry or {}).items(), key=lambda item: -item[1].logprob):
                top.setdefault(self._token(other), _finite(score.logprob))
            columns["tokens"].append(self._token(token))
            columns["token_logprobs"].append(_finite(entry[token].logprob) if entry else None)
            columns["top_logprobs"].append(top or None)
            columns["text_offset"].append(offset)
            if self.codec:
                offset += len(self.codec.token_bytes(skip)[token].translate(None, _CONTINUATIONS))
        return offset


class ChatReply(Reply):
    id_prefix = "chatcmpl"
    whole_object = "chat.completion"
    chunk_object = "chat.completion.chunk"
    body: ChatBody

    def __init__(self, body: ChatBody, model: str, chat: ChatFormat) -> None:
        super().__init__(body, model, chat.codec)
        self._chat = chat
        self._phase: Phase | None = None  # in which every sample starts
        self._readers: dict[int, MessageReader] = {}
        self._described = False

    def _extras(self) -> Json:
        described = self._described
        self._described = True
        return {} if described else self._about_prompt(self._prompts[0])

    def _fill(self, choice: Json, sample: CompletionOutput, prompt: RequestOutput | None) -> None:
        message: Json = {}
        if prompt:
            message["role"] = "assistant"
            self._phase = self._phase or self._chat.first_phase(prompt.prompt_token_ids)
            self._readers[sample.index] = MessageReader(self._chat, self._phase)
        reader = self._readers[sample.index]
        message |= reader.feed(sample.text, last=sample.finished())
        if not self.body.include_reasoning:
            message.pop("reasoning", None)
        if reader.call_count and sample.finish_reason == "stop":
            choice["finish_reason"] = "tool_calls"
        if not self.body.stream:
            for call in message.get("tool_calls", ()):
                del call["index"]
        choice["delta" if self.body.stream else "message"] = message
        choice["logprobs"] = {"content": self._logprobs(sample)} if self.body.logprobs else None

    def _logprobs(self, sample: CompletionOutput) -> list[Json]:
        content = []
        entries = sample.logprobs.scan() if sample.logprobs else ()
        for token, entry in zip(sample.token_ids, entries, strict=True):
            assert entry
            best = sorted(entry, key=lambda other: -entry[other].logprob)
            top = [self._scored(t, entry[t].logprob) for t in best[: self.body.top_logprobs or 0]]
            content.append({**self._scored(token, entry[token].logprob), "top_logprobs": top})
        return content

    def _scored(self, token: int, logprob: float) -> Json:
        data = list(self.codec.token_bytes()[token]) if self.codec else None
        return {"token": self._token(token), "logprob": _finite(logprob), "bytes": data}


def npy_base64(array: np.ndarray) -> str:
    file = io.BytesIO()
    np.save(file, array)
    return base64.b64encode(file.getbuffer()).decode()


def _check_succeeded(output: RequestOutput | BeamSearchOutput) -> None:
    for sample in output.sequences if isinstance(output, BeamSearchOutput) else output.outputs:
        if sample.finish_reason == "error":
            raise HTTPException(422, f"the request could not go on: {sample.stop_reason}")


def _finite(logprob: float) -> float:
    return logprob if logprob > LOWEST_LOGPROB else LOWEST_LOGPROB


def _as_samples(output: BeamSearchOutput) -> RequestOutput:
    prompt = output.prompt_token_ids
    samples = [
        CompletionOutput(
            index=index,
            text=beam.text,
            token_ids=beam.tokens[len(prompt) :],
            cumulative_logprob=None,
            logprobs=None,
            finish_reason=beam.finish_reason,
            stop_reason=beam.stop_reason,
        )
        for index, beam in enumerate(output.sequences)
    ]
    return RequestOutput(
        request_id="",
        prompt=None,
        prompt_token_ids=prompt,
        prompt_logprobs=None,
        outputs=samples,
        finished=True,
        num_cached_tokens=output.num_cached_tokens,
        weight_version=output.weight_version,
    )
