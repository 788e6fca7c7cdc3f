"""The options of the server, as opposed to those of its engine."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

from jaxserve.lora.request import LoRARequest

MAX_HEAD_BYTES = 2**16  # of a request's first line and headers
MAX_PIPELINED = 64  # requests on one connection that wait for an earlier one's reply
MAX_JSON_DEPTH = 64
MAX_JSON_ITEMS = 2**18  # strings, lists and objects, which cost far more than numbers
MAX_FIELDS = 256  # of one object that the server checks
LARGE_BODY_BYTES = 2**16
MAX_WAITING_UPLOADS = 2048
MAX_PROMPTS = 2048  # in one request
MAX_IMAGES = 32  # in one request
MAX_REQUEST_PIXELS = 128_000_000  # of all its images, before they are resized
MAX_IMAGE_BYTES = 20 * 2**20


@dataclass(frozen=True)
class Settings:
    model_names: tuple[str, ...]  # the first is the one in replies
    loras: tuple[LoRARequest, ...] = ()  # each is served as a model, by its name
    api_key: str | None = None
    chat_template: str | None = None
    tool_call_parser: str = "auto"
    checkpoint_defaults: bool = True
    log_requests: bool = False
    log_stats: bool = True
    max_body_bytes: int = 32 * 2**20
    max_queued_sequences: int = 8192
    max_queued_bytes: int = 768 * 2**20
    client_timeout: float = 60.0
    step_timeout: float = 300.0
    drain_timeout: float = 30.0
    allowed_media_domains: tuple[str, ...] = ()
    media_timeout: float = 10.0
    rl_routes: bool = False
    weights_folder: Path | None = None  # absolute, with no links in it
    max_weights_bytes: int = 4 * 2**30

    @property
    def max_json_values(self) -> int:
        return max(2**21, self.max_body_bytes // 8)
