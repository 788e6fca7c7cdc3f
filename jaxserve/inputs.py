"""The forms that a prompt may take. They are plain dicts, named for type checkers."""

from collections.abc import Sequence
from typing import Any, NotRequired, TypedDict


class _Extras(TypedDict, total=False):
    multi_modal_data: dict[str, Any]
    mm_processor_kwargs: dict[str, Any]  # laid over the engine's, for this prompt
    cache_salt: str  # prompts share cached pages only under an equal salt


class TextPrompt(_Extras):
    prompt: str


class TokensPrompt(_Extras):
    prompt_token_ids: Sequence[int]
    prompt: NotRequired[str]  # only passed through to the output


PromptType = str | Sequence[int] | TextPrompt | TokensPrompt
