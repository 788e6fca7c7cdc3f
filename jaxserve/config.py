"""The options of an engine."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from jaxserve import vllm_options
from jaxserve.checks import is_integer, is_number
from jaxserve.speculation import Speculation

MAX_LOGIT_BIASES = 4096  # of one request; every slot on the device has room for them

CHOICES: dict[str, tuple[Any, ...]] = {
    "dtype": ("auto", "bfloat16", "float16", "float32"),
    "load_format": ("auto", "dummy", "orbax"),
    "quantization": ("fp8",),
    "kv_cache_dtype": ("auto", "fp8"),
    "block_size": (16, 32, 64),
    "logprobs_mode": ("raw_logprobs", "temperature_logprobs", "processed_logprobs"),
    "distributed_executor_backend": ("external_launcher",),
    "attention_kernel": ("auto", "hopper", "ampere", "xla"),
    "reasoning_parser": ("auto", "none", "qwen3", "deepseek_r1", "mistral"),
}
_RANGES = {
    "max_model_len": (1, 2**24),
    "max_num_seqs": (1, 4096),
    "max_num_batched_tokens": (1, vllm_options.MAX_BATCHED_TOKENS),
    "kv_cache_memory_bytes": (1, 2**50),
    "num_gpu_blocks_override": (1, 2**24),
    "seed": (-(2**63), 2**64 - 1),
    "decode_steps": (1, 64),
    "max_logprobs": (0, 1024),
    "max_loras": (1, 64),
    "max_lora_rank": (1, 512),
    "max_cpu_loras": (1, 2**20),
    "max_image_pixels": (1, 2**31),
    "tensor_parallel_size": (1, 1024),
    "distributed_port": (1, 65535),
    "distributed_timeout_seconds": (1, 10**6),
}
_DTYPE_ALIASES = {"half": "float16", "float": "float32"}


def _option(default: Any, help: str, secret: bool = False) -> Any:
    return dataclasses.field(default=default, repr=not secret, metadata={"help": help})


@dataclass(frozen=True)
class EngineConfig:
    """The keyword arguments of `LLM` and `AsyncLLM`, and the flags of the command line."""

    model: str
    tokenizer: str | None = _option(None, "hub name or folder of the tokenizer, if not the model's")
    revision: str | None = _option(None, "branch, tag or commit of a hub model")
    dtype: str = _option("auto", "auto is bfloat16 on a GPU and float32 on a CPU")
    load_format: str = _option("auto", "auto reads safetensors or orbax; dummy is random weights")
    max_model_len: int | None = _option(None, "longest sequence, prompt and output together")
    max_num_seqs: int = _option(256, "most sequences running at once")
    max_num_batched_tokens: int | None = _option(
        None, "most tokens in a step: 8192 on a GPU and 512 on a CPU unless given"
    )
    gpu_memory_utilization: float = _option(0.9, "ceiling on our share of the card's memory")
    kv_cache_memory_bytes: int | None = _option(None, "size of the KV pages, in bytes")
    block_size: int = _option(32, "tokens in a KV page")
    num_gpu_blocks_override: int | None = _option(None, "number of KV pages")
    enable_prefix_caching: bool = _option(True, "reuse the pages of earlier, equal prefixes")
    seed: int | None = _option(None, "seeds the requests that bring no seed of their own")
    max_logprobs: int = _option(20, "most alternatives that a request may ask logprobs for")
    logprobs_mode: str = _option("raw_logprobs", "which distribution sampled logprobs describe")
    enable_sleep_mode: bool = _option(False, "check at start-up that sleep can free GPU memory")
    tensor_parallel_size: int = _option(1, "devices that share the model")
    devices: str | Sequence[int] | None = _option(None, "cpu, gpu, or the numbers of GPUs")
    distributed_executor_backend: str | None = _option(
        None, "external_launcher: each rank of torchrun or the like drives one device"
    )
    distributed_port: int | None = _option(None, "where those ranks meet; not MASTER_PORT itself")
    distributed_timeout_seconds: int = _option(600, "how long a rank waits for the others")
    skip_tokenizer_init: bool = _option(False, "work on token ids alone")
    limit_mm_per_prompt: Mapping[str, int] | None = _option(
        None, 'most images and videos in a prompt, as in {"image": 4, "video": 0}'
    )
    mm_processor_kwargs: Mapping[str, Any] | None = _option(
        None, 'how images are resized, as in {"max_pixels": 602112}'
    )
    max_image_pixels: int = _option(64_000_000, "an image with more is refused before decoding")
    allow_vision_tokens: bool = _option(False, "let the model sample image placeholder tokens")
    attention_kernel: str = _option("auto", "auto chooses by the card's compute capability")
    shared_prefix_attention: bool = _option(True, "read pages held by several sequences once")
    decode_steps: int | None = _option(None, "most tokens that a sequence draws in a step")
    async_scheduling: bool = _option(True, "plan the next step while the device runs this one")
    reasoning_parser: str = _option("auto", "the markers of reasoning; auto asks the tokenizer")
    tokenizer_revision: str | None = _option(None, "branch, tag or commit of a hub tokenizer")
    download_dir: str | None = _option(None, "where hub files are kept, if not the hub's cache")
    hf_token: str | None = _option(None, "for the hub, in place of HF_TOKEN", secret=True)
    hf_overrides: Mapping[str, Any] | None = _option(None, "values that replace config.json's")
    return_sampling_mask: bool = _option(False, "give the ids that each token was drawn from")
    enable_return_routed_experts: bool = _option(False, "give the experts that each token used")
    enable_lora: bool = _option(False, "take LoRA adapters with requests, without merging them")
    max_loras: int = _option(1, "most adapters on the device, and so in one batch")
    max_lora_rank: int = _option(16, "highest rank of an adapter")
    max_cpu_loras: int | None = _option(None, "adapters kept on the host: max_loras unless given")
    quantization: str | None = _option(None, "fp8 quantizes the layers' weights as they load")
    batch_invariant: bool = _option(False, "give a request the same bits in any batch")
    speculative_config: Mapping[str, Any] | None = _option(
        None, 'check drafts, as in {"method": "ngram", "num_speculative_tokens": 4}'
    )
    kv_cache_dtype: str = _option("auto", "fp8 halves the KV pages; auto is the model's dtype")

    @classmethod
    def from_options(cls, model: str | os.PathLike[str], **options: Any) -> EngineConfig:
        """Builds a config from what a user passed, vLLM's options included. None is the default."""
        known = [field.name for field in dataclasses.fields(cls)]
        own, refusals = vllm_options.engine_options(options, known)
        given = {name: value for name, value in own.items() if value is not None}
        if os.environ.get("VLLM_BATCH_INVARIANT") == "1":
            given.setdefault("batch_invariant", True)
        try:
            config = cls(model, **given)  # type: ignore[arg-type]
        except ValueError as error:
            refusals.append(str(error))
        if refusals:
            raise ValueError("\n".join(refusals))
        return config

    def __post_init__(self) -> None:
        refusals = []
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if value is None and field.default is None:
                continue
            try:
                object.__setattr__(self, field.name, _checked(field.name, str(field.type), value))
            except ValueError as error:
                refusals.append(str(error))
        if refusals:
            raise ValueError("\n".join(refusals))
        self._check_combinations()

    def _check_combinations(self) -> None:
        if self.kv_cache_memory_bytes and self.num_gpu_blocks_override:
            raise ValueError("give kv_cache_memory_bytes or num_gpu_blocks_override, not both")
        launched = self.distributed_executor_backend
        size = self.tensor_parallel_size
        if isinstance(self.devices, tuple) and len(self.devices) != (1 if launched else size):
            wanted = (
                "this rank's GPU" if launched else f"as many GPUs as tensor_parallel_size={size}"
            )
            raise ValueError(f"devices={list(self.devices)} must name {wanted}")
        if self.batch_invariant and (size > 1 or self.enable_lora):
            other = f"tensor_parallel_size={size}" if size > 1 else "enable_lora=True"
            instead = "an engine for each GPU" if size > 1 else "merge_lora"
            raise ValueError(f"batch_invariant=True is not supported with {other}; use {instead}")
        if self.distributed_port and not launched:
            raise ValueError("distributed_port needs distributed_executor_backend")
        speculation = self.speculation
        if speculation and self.decode_steps and speculation.drafts >= self.decode_steps:
            raise ValueError(
                f"speculative_config draws up to {speculation.drafts + 1} tokens in a step, more "
                f"than decode_steps={self.decode_steps}; leave that out"
            )

    @property
    def speculation(self) -> Speculation | None:
        return Speculation.read(self.speculative_config) if self.speculative_config else None

    @property
    def spans_processes(self) -> bool:
        return bool(self.distributed_executor_backend) and self.tensor_parallel_size > 1


def _checked(name: str, kind: str, value: Any) -> Any:
    """The value of one option in its normal form."""

    def require(condition: bool, expected: str) -> None:
        if not condition:
            raise ValueError(f"{name} must be {expected}, not {value!r}")

    if name == "dtype":
        # Trainers pass torch.bfloat16 or jnp.bfloat16 as readily as the name.
        spelled = getattr(value, "__name__", str(value)).removeprefix("torch.")
        value = _DTYPE_ALIASES.get(spelled, spelled)
    if name == "kv_cache_dtype" and value == "fp8_e4m3":  # vLLM's other name for it
        value = "fp8"
    if name in CHOICES:
        require(value in CHOICES[name], f"one of {', '.join(map(str, CHOICES[name]))}")
        return CHOICES[name][CHOICES[name].index(value)]
    if name in _RANGES:
        low, high = _RANGES[name]
        require(is_integer(value) and low <= value <= high, f"an integer from {low} to {high}")
        return int(value)
    if name == "gpu_memory_utilization":
        require(is_number(value) and 0 < float(value) <= 1, "a number above 0 and at most 1")
        return float(value)
    if name == "devices":
        if isinstance(value, str) and value in ("cpu", "gpu"):
            return value
        listed = isinstance(value, list | tuple) and all(map(is_integer, value))
        require(
            listed and len(value) == len(set(value)) > 0 and min(value) >= 0,
            '"cpu", "gpu" or a list of distinct GPU numbers',
        )
        return tuple(map(int, value))
    if kind.startswith("Mapping"):
        require(isinstance(value, Mapping), "a dict")
        if name == "limit_mm_per_prompt":
            counts = all(is_integer(count) and count >= 0 for count in value.values())
            require(
                counts and set(value) <= {"image", "video", "audio"}, "counts by image or video"
            )
        return dict(value)
    if kind == "bool":
        require(isinstance(value, bool), "True or False")
    elif kind.startswith("str"):
        require(isinstance(value, str | os.PathLike) and value != "", "a name or a path")
        return os.fspath(value)
    return value
