"""The bodies of requests. These give only types: ranges are for the engine's one validator."""

from __future__ import annotations

from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, SkipValidation, model_validator

from jaxserve.server.settings import MAX_FIELDS

# Without it, a long list of the wrong type would be answered with an error for each entry.
_FAIL_FAST = Field(fail_fast=True)
TokenIds = Annotated[list[int], _FAIL_FAST]
Strings = Annotated[list[str], _FAIL_FAST]


class Body(BaseModel):
    """Refuses unknown fields by name, converts nothing, and reads null as absent."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, body: Any) -> Any:
        if not isinstance(body, dict):
            return body
        if len(body) > MAX_FIELDS:  # or each unknown one would get an error of its own
            raise ValueError(f"an object may have {MAX_FIELDS} fields; got {len(body)}")
        # A null max_tokens lifts the default limit.
        return {k: v for k, v in body.items() if v is not None or k == "max_tokens"}


class StreamOptions(Body):
    include_usage: bool = False
    continuous_usage_stats: bool = False


class JsonSchema(Body):
    name: str | None = None
    description: str | None = None
    schema_: dict[str, Any] = Field(alias="schema")
    strict: bool | None = None  # the schema is always enforced


class ResponseFormat(Body):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None


class StructuredOutputs(Body):
    json_: dict[str, Any] | str | None = Field(None, alias="json")
    json_object: bool | None = None
    regex: str | None = None
    choice: Strings | None = None
    grammar: str | None = None


class GenerationBody(Body):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions | None = None
    request_id: str | None = Field(None, max_length=256)
    priority: Literal[0] = 0

    # These describe a request to OpenAI's service, and say nothing about its reply.
    user: str | None = None
    safety_identifier: str | None = None
    metadata: dict[str, Any] | None = None
    store: bool = False
    service_tier: str | None = None
    prompt_cache_key: str | None = None
    prompt_cache_retention: str | None = None

    n: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: str | Strings | None = None
    stop_token_ids: TokenIds | None = None
    ignore_eos: bool = False
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[str, SkipValidation[float]] | None = None  # the engine counts them first
    allowed_token_ids: TokenIds | None = None
    bad_words: Strings | None = None
    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    thinking_token_budget: int | None = None
    prompt_logprobs: int | None = None
    detokenize: bool = True
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    truncate_prompt_tokens: int | None = None
    spaces_between_special_tokens: bool = True

    use_beam_search: bool = False
    length_penalty: float = 1.0
    early_stopping: bool | Literal["never"] = False

    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    cache_salt: str | None = None


class CompletionBody(GenerationBody):
    prompt: str | TokenIds | Strings | Annotated[list[TokenIds], _FAIL_FAST]
    max_tokens: int | None = 16
    logprobs: int | None = None
    echo: bool = False
    best_of: int | None = None
    add_special_tokens: bool = True


class Message(BaseModel):
    """Further fields, such as `name` or `reasoning_content`, are for the chat template."""

    model_config = ConfigDict(extra="allow", strict=True)

    role: str
    content: str | Annotated[list[dict[str, Any]], _FAIL_FAST] | None = None


class Function(Body):
    """Further fields, such as the `return` that transformers writes, are for the chat template."""

    model_config = ConfigDict(extra="allow")

    name: str = Field(min_length=1)
    description: str | None = None
    parameters: dict[str, Any] | None = None
    strict: bool | None = None


class Tool(Body):
    type: Literal["function"]
    function: Function
    _given: dict[str, Any] = PrivateAttr()

    @model_validator(mode="wrap")
    @classmethod
    def _keep_given(cls, given: Any, validate: Any) -> Self:
        tool = validate(given)
        tool._given = given
        return tool

    def as_given(self) -> dict[str, Any]:
        """Templates print a tool as JSON, so the order of its keys is part of the prompt."""
        return self._given


class Conversation(Body):
    messages: Annotated[list[Message], _FAIL_FAST] = []
    tools: Annotated[list[Tool], _FAIL_FAST] | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    mm_processor_kwargs: dict[str, Any] | None = None
    reasoning_effort: str | None = None
    add_generation_prompt: bool = True
    continue_final_message: bool = False


class ChatBody(GenerationBody, Conversation):
    messages: Annotated[list[Message], _FAIL_FAST]
    max_completion_tokens: int | None = None
    logprobs: bool = False
    top_logprobs: int | None = None
    tool_choice: Literal["auto", "none", "required"] | Tool | None = None
    parallel_tool_calls: bool = True
    include_reasoning: bool = True
    echo: Literal[False] = False
    add_special_tokens: Literal[False] = False
    modalities: Annotated[list[Literal["text"]], _FAIL_FAST] | None = None


class TokenizeBody(Conversation):
    model: str | None = None
    prompt: str | None = None
    add_special_tokens: bool = True


class DetokenizeBody(Body):
    model: str | None = None
    tokens: TokenIds


class Error(BaseModel):
    message: str
    type: str
    param: str | None
    code: int


class ErrorReply(BaseModel):
    error: Error
