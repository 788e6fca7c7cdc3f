"""The engine's own model as a differentiable function, so that a trainer needs no second one.

With `batch_invariant`, each step of the forward pass runs the engine's exact kernels. The backward
pass computes that step again in plain XLA, as it would have anyway, and differentiates that.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike, DTypeLike

from jaxserve.models.context import Context
from jaxserve.models.decoder import Decoder, Layer
from jaxserve.models.layout import Weight
from jaxserve.models.linear import Linear
from jaxserve.models.norms import RMSNorm
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights.blueprint import build
from jaxserve.ops.attention import kv
from jaxserve.ops.attention.whole import DenseAttention, ExactAttention
from jaxserve.ops.backend import Backend
from jaxserve.ops.delta.whole import ExactDelta, WholeDelta
from jaxserve.ops.exact.xla import widened
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.logprobs import logprob_table, scan_rows
from jaxserve.vision.batch import BatchImages

__all__ = ["token_logprobs"]

Module = TypeVar("Module")


@partial(
    jax.jit, static_argnames=("config", "dtype", "chunk_size", "batch_invariant", "kv_cache_dtype")
)
def token_logprobs(
    config: ModelConfig,
    weights: Mapping[str, ArrayLike],
    tokens: ArrayLike,  # [batch, length], padded on the right with any ids
    *,
    temperature: ArrayLike = 1.0,
    dtype: DTypeLike | None = None,
    chunk_size: int = 1024,
    routed_experts: ArrayLike | None = None,  # [batch, length - 1, layers, top_k]
    images: BatchImages | None = None,
    batch_invariant: bool = False,
    kv_cache_dtype: str = "auto",
) -> Array:  # [batch, length] float32
    """The logprob of each token given those before it. The first column is zero.

    `config` is `LLM.model_config`, and `weights` is like `LLM.get_weights()`. The arithmetic is in
    `dtype`, by default that of the weights. Logits exist for `chunk_size` tokens at a time and
    activations for one layer at a time: the backward pass computes them again.

    `routed_experts` replaces the routers' choices, except where it is negative. The experts' shares
    still come from the routers, which so get their gradients. `images` is from `LLM.batch_images`.

    The last two options are the engine's. With `batch_invariant`, the logprobs are the very ones
    that such an engine samples, on the same kind of device.
    """
    tokens = jnp.asarray(tokens)
    if tokens.ndim != 2 or not tokens.size or not jnp.issubdtype(tokens.dtype, jnp.integer):
        raise ValueError(f"tokens must be [batch, length] ids, not {tokens.dtype}{tokens.shape}")
    if chunk_size < 1:
        raise ValueError(f"chunk_size must be at least 1, not {chunk_size}")
    if images is not None and images.sources.shape != tokens.shape:
        raise ValueError(f"images is for tokens of {images.sources.shape}, not {tokens.shape}")
    replayed: Sequence[Array | None] = [None] * config.num_layers
    if routed_experts is not None:
        replayed = _by_layer(config, routed_experts, tokens.shape)
    given = _bind(config, weights, with_tower=images is not None)
    dtype = jnp.dtype(given.head.weight.get_value().dtype if dtype is None else dtype)
    model = _cast(given, dtype)

    batch, length = tokens.shape
    flat = tokens.ravel()
    positions = jnp.tile(jnp.arange(length), (config.position_axes, batch))
    if images is not None:
        positions = images.positions.reshape(len(positions), -1)
    # Given constants, XLA would compute with the host's arithmetic, and not the device's.
    positions = lax.optimization_barrier(positions)
    page_dtype = kv.page_dtype(kv_cache_dtype, dtype)
    plain = Context(
        rotations=model.rotations(positions),
        attend=DenseAttention(length, chunk_size, page_dtype),
        recur=WholeDelta(length),
    )
    exact = None
    if batch_invariant:
        backend = _exact_backend(config, dtype)
        attend = ExactAttention(length, backend.kernel, page_dtype)
        exact = replace(plain, backend=backend, attend=attend, recur=ExactDelta(length, backend))

    # Rows are cast after the lookup, so that their gradients add up in the given precision.
    x = _cast(jnp.take(given.embedding.weight.get_value(), flat, axis=0, mode="clip"), dtype)
    if config.embedding_scale != 1:
        x *= config.embedding_scale
    added: list[_Added | None] = [None] * config.num_layers
    if images is not None and images.patches:
        is_image = images.sources.reshape(-1, 1) >= 0
        features = _image_features(given, images, dtype)
        rows, *deepstack = jnp.split(features, features.shape[1] // config.hidden_size, axis=1)
        x = jnp.where(is_image, rows, x)
        added[: len(deepstack)] = [_Added(is_image, part) for part in deepstack]

    def run_layer(
        x: Array, inputs: tuple[Layer, Array | None, _Added | None]
    ) -> tuple[Array, None]:
        layer, experts, added = inputs
        return _step(_run_layer, exact, plain, experts, x, layer, added), None

    inputs = zip(model.layers, replayed, added, strict=True)
    for _, alike in itertools.groupby(inputs, jax.tree.structure):
        layers = jax.tree.map(lambda *leaves: jnp.stack(leaves), *alike)
        x, _ = lax.scan(run_layer, x, layers)

    def score_chunk(x: Array, targets: Array) -> Array:
        return _step(_score, exact, plain, None, x, model.norm, given.head, targets, temperature)

    chunk = min(chunk_size, tokens.size + -tokens.size % 8)
    scores = scan_rows(score_chunk, _padded(x, chunk), _padded(jnp.roll(flat, -1), chunk), chunk)
    scores = scores[: tokens.size].reshape(batch, length)
    return jnp.pad(scores[:, :-1], ((0, 0), (1, 0)))


class _Added(NamedTuple):
    """DeepStack: image features that are added to the output of one of the first layers."""

    is_image: Array  # [tokens, 1]
    rows: Array  # [tokens, hidden]


# From (context, experts to replay or None, *operands) to (result, experts that it used).
_Step = Callable[..., tuple[Array, Array | None]]


def _run_layer(
    context: Context, experts: Array | None, x: Array, layer: Layer, added: _Added | None
) -> tuple[Array, Array | None]:
    x, _ = layer.mix(x, None, context)
    x, experts = layer.feed_forward(x, context, experts)
    return x if added is None else jnp.where(added.is_image, x + added.rows, x), experts


def _score(
    context: Context,
    _: None,
    x: Array,
    norm: RMSNorm,
    head: Linear,
    targets: Array,
    temperature: ArrayLike,
) -> tuple[Array, None]:
    # The head is cast for each chunk, so that its gradients add up in the given precision.
    normed = context.backend.norm(x, norm.operands)
    logits = _cast(head, x.dtype)(normed, context, dtype=jnp.float32)
    if context.backend.exact:
        temperatures = lax.optimization_barrier(jnp.full(len(x), temperature, jnp.float32))
        table = logprob_table(Logits.of(logits), targets, 0, temperature=temperatures, exact=True)
        return table[:, 0].view(jnp.float32), None
    logits /= temperature
    chosen = jnp.take_along_axis(logits, targets[:, None], axis=1, mode="clip")[:, 0]
    return chosen - jax.nn.logsumexp(logits, axis=1), None


def _step(
    step: _Step, exact: Context | None, plain: Context, experts: Array | None, *operands: Any
) -> Array:
    """Runs a step, and keeps only its operands for the backward pass."""
    if exact is None:
        return jax.checkpoint(step)(plain, experts, *operands)[0]
    return _exact_step(step, exact, plain, experts, operands)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _exact_step(
    step: _Step, exact: Context, plain: Context, experts: Array | None, operands: tuple[Any, ...]
) -> Array:
    return step(exact, experts, *operands)[0]


def _exact_forward(
    step: _Step, exact: Context, plain: Context, experts: Array | None, operands: tuple[Any, ...]
) -> tuple[Array, Any]:
    # The experts are kept, since the plain pass might break a near tie the other way.
    result, experts = step(exact, experts, *operands)
    return result, (plain, experts, operands)


def _plain_backward(step: _Step, kept: Any, cotangent: Array) -> tuple[Any, ...]:
    plain, experts, operands = kept
    _, pull_back = jax.vjp(lambda *operands: step(plain, experts, *operands)[0], *operands)
    return None, None, None, pull_back(cotangent)


_exact_step.defvjp(_exact_forward, _plain_backward)


def _exact_backend(config: ModelConfig, dtype: DTypeLike) -> Backend:
    """That of an engine on the device where JAX computes by default."""
    device = jax.config.values["jax_default_device"]
    if not isinstance(device, jax.Device):  # None, or the name of a platform
        device = jax.local_devices(backend=device)[0]
    return Backend.choose("auto", device, dtype, config.head_dim, config.group_size, exact=True)


def _image_features(model: Decoder, images: BatchImages, dtype: DTypeLike) -> Array:
    """[tokens, features]. The backward pass keeps one image's activations at a time."""
    if model.vision is None:
        raise ValueError(f"images was given, but this {model.config.architecture} takes none")

    @jax.checkpoint
    def encode(tower: Any, patches: Any) -> Array:
        return _cast(tower, dtype)(patches, *images.normalization)

    encoded = [lax.map(partial(encode, model.vision), stack) for stack in images.patches]
    rows = jnp.concatenate([stack.reshape(-1, stack.shape[-1]) for stack in encoded])
    return jnp.take(rows, images.sources.ravel(), axis=0, mode="clip")


def _by_layer(config: ModelConfig, routed: ArrayLike, shape: tuple[int, ...]) -> list[Array]:
    """Each layer's [batch * length, top_k]. The last token predicts nothing, so it has none."""
    if config.experts is None:
        raise ValueError(f"routed_experts was given, but this {config.architecture} has no experts")
    routed = jnp.asarray(routed)
    wanted = (shape[0], shape[1] - 1, config.num_layers, config.experts.top_k)
    if routed.shape != wanted or not jnp.issubdtype(routed.dtype, jnp.integer):
        raise ValueError(
            f"routed_experts must be [batch, length - 1, layers, top_k] = {wanted} integers, "
            f"not {routed.dtype}{routed.shape}"
        )
    padded = jnp.pad(routed.astype(jnp.int32), ((0, 0), (0, 1), (0, 0), (0, 0)))
    return list(padded.reshape(-1, *wanted[2:]).swapaxes(0, 1))


def _bind(config: ModelConfig, tensors: Mapping[str, Any], with_tower: bool) -> Decoder:
    """Joins tensors into the model's fused weights."""
    blueprint = build(config, jnp.float32)
    blocks = {}
    filled: set[str] = set()
    for name, tensor in tensors.items():
        if blueprint.ignores(name):
            continue
        _, part = blueprint.place(name, tensor.shape)
        if not filled.isdisjoint(part.fills):
            raise ValueError(f"tensor {name!r} is a second copy of a weight; leave it out")
        filled.update(part.fills)
        blocks[part.name] = part.to_block(tensor)
    tower = set(jax.tree.leaves(blueprint.bind(blueprint.weights).vision))

    def join(weight: Weight) -> Array | None:
        if weight in tower and not with_tower:
            return None
        for name in weight.fills:
            if name not in filled:
                raise ValueError(f"weights lacks {name}")
        names = [part.name for part in weight.parts]
        if names[0] not in blocks:  # A stack of experts has come as a tensor for each.
            names = weight.fills
        joined = jnp.concatenate([blocks[name] for name in names], weight.fused_axis)
        return joined.reshape(weight.shape)

    leaves = map(join, blueprint.weights)
    return blueprint.bind([blueprint.as_trained(*pair) for pair in enumerate(leaves)])


def _cast(module: Module, dtype: DTypeLike) -> Module:
    def cast(leaf: Array) -> Array:
        # XLA may skip a rounding that is later widened, and the engine's weights have had theirs.
        return leaf if leaf.dtype == dtype else widened(leaf.astype(dtype)).astype(dtype)

    return jax.tree.map(cast, module)


def _padded(rows: Array, multiple: int) -> Array:
    return jnp.pad(rows, [(0, -len(rows) % multiple)] + [(0, 0)] * (rows.ndim - 1))
