"""Tokens in and tokens out, with images: what a trainer needs and OpenAI's routes lack."""

from typing import Any, Literal

from fastapi import APIRouter, FastAPI, Request, Response

from jaxserve.async_llm import off_loop
from jaxserve.errors import EngineError
from jaxserve.outputs import CompletionOutput, RequestOutput
from jaxserve.server import media
from jaxserve.server.capacity import Ticket
from jaxserve.server.params import engine_params, structured_outputs
from jaxserve.server.protocol import CompletionBody, Strings, TokenIds
from jaxserve.server.replies import CompletionReply, npy_base64, to_json
from jaxserve.server.service import Service


class RolloutBody(CompletionBody):
    prompt: TokenIds
    images: Strings = []  # noqa: RUF012 (pydantic copies it)
    logprobs: Literal[0] | None = None
    prompt_logprobs: None = None
    stream: Literal[False] = False
    echo: Literal[False] = False
    use_beam_search: Literal[False] = False


def add_rollout_routes(app: FastAPI, posts: APIRouter, service: Service) -> None:
    """`posts` is the router whose bodies the guard reads and bounds."""

    @app.get("/server_info")
    async def server_info() -> dict[str, Any]:
        config = service.llm.engine_config
        return {
            "logprobs_mode": config.logprobs_mode,
            "return_sampling_mask": config.return_sampling_mask,
        }

    @posts.post("/rollouts")
    async def rollouts(body: RolloutBody, request: Request) -> Response:
        ticket = request.scope["ticket"]
        service.check_model(body.model)
        # The checkpoint's recommended sampling is for chat. A trainer gets what it asked for.
        params = await ticket.run(lambda: engine_params(body, {}, structured_outputs(body)))
        ticket.hold_sequences(body.n)
        head = CompletionReply(body, service.reply_name(body.model), service.llm.codec)
        outputs = await service.submit([await _prompt(body, service, ticket)], params, head, ticket)
        _, output = await anext(outputs)
        return Response(await off_loop(_reply, output), media_type="application/json")


async def _prompt(body: RolloutBody, service: Service, ticket: Ticket) -> dict[str, Any]:
    prompt: dict[str, Any] = {"prompt_token_ids": body.prompt}
    if body.images:
        parts: list[Any] = [{"type": "image_url", "image_url": url} for url in body.images]
        body.images = []  # The body is kept until the reply ends.
        await media.load_images([{"content": parts}], service.settings, service.max_pixels, ticket)
        prompt["multi_modal_data"] = {"image": [part["image"] for part in parts]}
    return prompt


def _reply(output: RequestOutput) -> str:
    samples = [_sample(sample) for sample in output.outputs]
    return to_json({"samples": samples, "weight_version": output.weight_version})


def _sample(sample: CompletionOutput) -> dict[str, Any]:
    if sample.finish_reason not in ("stop", "length"):
        raise EngineError(f"a rollout was cut short: {sample.stop_reason or sample.finish_reason}")
    logprobs = [] if sample.logprobs is None else sample.logprobs.values.tolist()
    reply: dict[str, Any] = {"token_ids": sample.token_ids, "logprobs": logprobs}
    if sample.sampling_mask is not None:
        reply["sampling_mask"] = sample.sampling_mask.token_ids
    if sample.routed_experts is not None:
        reply["routed_experts"] = npy_base64(sample.routed_experts)
    return reply
