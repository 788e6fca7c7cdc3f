"""Tunix on jaxserve: `ClusterConfig(rollout_engine=JaxserveRollout, ...)`."""

from __future__ import annotations

import importlib
import warnings
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from tunix.generate.tokenizer_adapter import TokenizerAdapter
from tunix.models import hf_mapping
from tunix.rl.rollout.base_rollout import BaseRollout, RolloutConfig, RolloutOutput

from jaxserve.config import EngineConfig
from jaxserve.integrations.samples import only_sample, sampled_logprobs
from jaxserve.llm import LLM
from jaxserve.models.rope import RopeConfig, plain_frequencies
from jaxserve.sampling_params import SamplingParams

__all__ = ["JaxserveRollout"]

_LLAMA3_THETA = 1_000_000  # Tunix's Llama3 always uses this, and never reads its config's.


class JaxserveRollout(BaseRollout):
    """Reads the `rollout_vllm_*` fields of the config, so it can take the place of "vllm"."""

    def __init__(
        self, rollout_actor: Any, tokenizer: Any, mesh: Any, rollout_config: RolloutConfig
    ) -> None:
        is_adapted = isinstance(tokenizer, TokenizerAdapter)
        self._tokenizer = tokenizer if is_adapted else TokenizerAdapter(tokenizer)
        self._manifest = _manifest(rollout_actor)
        self._lora = rollout_config.rollout_vllm_lora_config
        has_lora = bool(nnx.state(rollout_actor, nnx.LoRAParam))
        if has_lora and not {"rank", "alpha"} <= set(self._lora or ()):
            raise ValueError("with LoRA, rollout_vllm_lora_config must give its rank and alpha")
        # With LoRA, an update brings the adapter alone, so the base is read from here.
        self._adapted = rollout_actor if has_lora else None
        options = _engine_options(rollout_config, mesh)
        self.llm = LLM(rollout_config.rollout_vllm_model_version, **options)
        _warn_if_ropes_differ(rollout_actor, self.llm.model_config.rope)
        _warn_if_updates_are_rounded(rollout_actor, self.llm.engine_config)
        self.release_for_training()  # A tensor that Tunix never sends is then an error.
        self.update_params(nnx.state(rollout_actor, nnx.Param))
        self.restore_after_training()

    def generate(
        self,
        prompts: list[str] | None,
        rollout_config: RolloutConfig,
        *,
        prompt_token_ids: Any = None,
    ) -> RolloutOutput:
        rows = prompt_token_ids if prompts is None else map(self._tokenize, prompts)
        ids = [np.asarray(row).tolist() for row in rows]
        outputs = self.llm.generate(ids, self._params(rollout_config), use_tqdm=False)
        samples = [only_sample(output) for output in outputs]
        width = max(rollout_config.max_prompt_length, *map(len, ids))
        padded = [[self.pad_id()] * (width - len(row)) + row for row in ids]
        logprobs = [np.array(sampled_logprobs(sample), np.float32) for sample in samples]
        return RolloutOutput(
            text=[sample.text for sample in samples],
            logits=None,
            tokens=[np.array(sample.token_ids, np.int32) for sample in samples],
            left_padded_prompt_tokens=np.array(padded, np.int32),
            logprobs=logprobs if rollout_config.return_logprobs else None,
            prompt_lengths=np.array([len(row) for row in ids], np.int32),
        )

    def _tokenize(self, text: str) -> list[int]:
        bos = self._tokenizer.bos_id()
        return self._tokenizer.dedup_bos_ids(([bos] if bos else []) + self._tokenizer.encode(text))

    def _params(self, config: RolloutConfig) -> SamplingParams:
        asked = {
            "beam_size": config.beam_size,
            "return_logits": config.return_logits,
            "return_routed_experts": config.return_routed_experts,
            "num_logprobs": config.num_logprobs > 1,
        }
        refused = [name for name, is_asked in asked.items() if is_asked]
        if refused:
            raise ValueError(f"JaxserveRollout does not support {', '.join(refused)}")
        settings = dict(
            max_tokens=config.max_tokens_to_generate,
            temperature=config.temperature,
            top_p=config.top_p or 1.0,
            top_k=config.top_k or 0,
            stop_token_ids=config.eos_tokens or [self.eos_id()],
            logprobs=0 if config.return_logprobs else None,
        )
        return SamplingParams(**settings | config.rollout_vllm_sampling_kwargs)

    def get_per_token_logps(self, prompt_tokens: Any, completion_tokens: Any) -> jax.Array:
        """Takes padded rows, and gives [batch, completion] with zeros for the padding."""
        completions = np.asarray(completion_tokens)
        is_token = completions != self.pad_id()
        scores = self.llm.score_continuations(
            [row[row != self.pad_id()].tolist() for row in np.asarray(prompt_tokens)],
            [row[mask].tolist() for row, mask in zip(completions, is_token, strict=True)],
            use_tqdm=False,
        )
        logprobs = np.zeros(completions.shape, np.float32)
        logprobs[is_token] = np.concatenate([score.logprobs for score in scores])
        return jnp.asarray(logprobs)

    def update_params(self, params: Any, filter_types: Any = None) -> None:
        # On a CPU Tunix forbids transfers here, though all memory is then the host's.
        with jax.transfer_guard("allow"):
            weights = _by_name(params)
            if self._adapted is not None:
                base = _by_name(nnx.state(self._adapted, nnx.Param))
                weights = _merged(base | weights, self._lora["alpha"] / self._lora["rank"])
            self.llm.wake_up(["weights"])
            self.llm.load_weights(hf_mapping.to_hf_impl(self._manifest, weights))

    def release_for_training(self, free_weights: bool = True, src_state: Any = None) -> None:
        with warnings.catch_warnings():
            # It warns that only JAX can use what is freed, and the trainer is JAX.
            warnings.filterwarnings("ignore", "JAX was started with an allocator")
            self.llm.sleep(level=2 if free_weights else 1)

    def restore_after_training(self) -> None:
        with jax.transfer_guard("allow"):
            self.llm.wake_up()

    def pad_id(self) -> int:
        return self._tokenizer.pad_id()

    def eos_id(self) -> int:
        return self._tokenizer.eos_id()

    def model(self) -> None:
        """None tells Tunix that no weights are shared, so that it sends every update."""

    def close(self) -> None:
        self.llm.close()


def _engine_options(config: RolloutConfig, mesh: Any) -> dict[str, Any]:
    if not config.rollout_vllm_model_version:
        raise ValueError("rollout_vllm_model_version must name the model, for its config.json")
    if config.data_parallel_size > 1 or config.expert_parallel_size > 1 or mesh.is_multi_process:
        raise ValueError(
            "JaxserveRollout is one engine on one host, without data_parallel_size or "
            "expert_parallel_size"
        )
    size = config.tensor_parallel_size if config.tensor_parallel_size > 0 else mesh.size
    devices = mesh.local_devices[:size]
    is_cpu = devices[0].platform == "cpu"
    seed = config.seed
    options = dict(
        devices="cpu" if is_cpu else [device.local_hardware_id for device in devices],
        tensor_parallel_size=size,
        dtype=None if config.data_type is None else jnp.dtype(config.data_type).name,
        load_format="dummy",
        max_model_len=config.kv_cache_size,
        gpu_memory_utilization=config.rollout_vllm_hbm_utilization or 0.2,
        max_num_seqs=config.rollout_vllm_max_num_seqs,
        max_num_batched_tokens=config.rollout_vllm_max_num_batched_tokens,
        seed=int(jax.random.bits(seed)) if isinstance(seed, jax.Array) else seed,
        # Tunix scores a token over the whole vocabulary, whatever top-k and top-p left of it.
        logprobs_mode="temperature_logprobs",
    )
    given = {name: value for name, value in options.items() if value is not None}
    return given | config.rollout_vllm_kwargs


def _family(model: Any) -> str:
    for family in ("llama3", "qwen2", "qwen3"):
        if type(model.config).__module__ == f"tunix.models.{family}.model":
            return family
    raise ValueError(f"JaxserveRollout takes Llama3, Qwen2 or Qwen3, not {type(model).__name__}")


def _manifest(model: Any) -> Any:
    """Tunix's own rules for giving this model's weights Hugging Face's names and shapes."""
    params = importlib.import_module(f"tunix.models.{_family(model)}.params")
    return params.build_to_hf_manifest(model.config)


def _warn_if_ropes_differ(model: Any, rope: RopeConfig) -> None:
    """With another rope, the same weights are another policy."""
    theta = _LLAMA3_THETA if _family(model) == "llama3" else model.config.rope_theta
    frequencies = plain_frequencies(theta, model.config.head_dim)
    if rope.scale == 1 and np.array_equal(rope.frequencies, frequencies):
        return
    overrides = {"rope_scaling": {"rope_type": "default", "rope_theta": theta}}
    warnings.warn(
        f"Tunix's model has an unscaled rope with rope_theta={theta} and the checkpoint does not, "
        "so the rollouts are not from the policy that is trained; to sample from that, set "
        f"rollout_vllm_kwargs['hf_overrides'] = {overrides}",
        stacklevel=3,
    )


def _warn_if_updates_are_rounded(model: Any, engine: EngineConfig) -> None:
    # Llama3 has no dtype in its config, and computes in that of its weights.
    dtype = getattr(model.config, "dtype", model.embedder.input_embedding.dtype)
    is_float32 = engine.dtype == "float32" or (engine.dtype == "auto" and engine.devices == "cpu")
    if is_float32 or jnp.dtype(dtype) != jnp.float32:
        return
    warnings.warn(
        "Tunix's model computes in float32, but the engine rounds small updates away, so the "
        "rollouts drift from the policy that is trained; let the model compute in the engine's "
        "dtype, which by default is bfloat16 on a GPU",
        stacklevel=3,
    )


def _by_name(state: Any) -> dict[str, jax.Array]:
    return {".".join(map(str, path)): leaf[...] for path, leaf in nnx.to_flat_state(state)}


def _merged(weights: dict[str, jax.Array], scale: float) -> dict[str, jax.Array]:
    """Qwix keeps the factors of a weight beside it, as NAME_lora_a and NAME_lora_b."""
    merged = {name: weight for name, weight in weights.items() if "_lora_" not in name}
    for name, weight in merged.items():
        if f"{name}_lora_a" in weights:
            a = weights[f"{name}_lora_a"].astype(jnp.float32)
            b = weights[f"{name}_lora_b"].astype(jnp.float32)
            change = jnp.tensordot(a, b, 1, precision="highest").reshape(weight.shape)
            merged[name] = (weight + scale * jax.device_put(change, weight.sharding)).astype(
                weight.dtype
            )
    return merged
