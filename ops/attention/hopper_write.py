"""All that lies between the QKV product and attention, as one Mosaic GPU kernel.

A thread block takes one head of a few tokens, and each warp a token at a time. It applies the norm
and the rotation, and stores the head where attention reads it.
"""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.attention import kv
from jaxserve.ops.attention.qkv import QKV
from jaxserve.ops.exact.xla import shortened
from jaxserve.ops.mosaic import WARPS, compiler_params, load, row_for_each_warp, spread, store

PREFETCHED = 256  # Elements of `work` for each thread block: the most that one copy can take.


def rotate_and_write(
    qkv: QKV, pages: jax.Array, cache_indices: jax.Array, work: jax.Array, exact: bool = False
) -> tuple[jax.Array, jax.Array]:
    """As `QKV.split` and then `kv.write`: q [tokens, kv_heads, group, head_dim], and the pages.

    It also brings attention's `work` back into the L2 cache, from which the weights evicted it.
    If `exact`, the rotation multiplies numbers so short that no product is rounded.
    """
    page_count, kv_heads, _, page_size, head_dim = pages.shape
    tokens, _, heads, _ = qkv.fused.shape
    group = heads - 2
    half = head_dim // 2
    # A thread block writes its tokens to the pages in turn, so it takes few if there are few.
    height = WARPS * (1 if tokens <= 128 else 2 if tokens <= 512 else 4)
    matrix = row_for_each_warp(half)
    # With one query a token the copy is contiguous, and would run on into the next head.
    stored_tokens = tokens + (-tokens % height if group == 1 else 0)

    def padded(array: jax.Array, value: int = 0) -> jax.Array:
        widths = [(0, -tokens % height)] + [(0, 0)] * (array.ndim - 1)
        return jnp.pad(array, widths, constant_values=value)

    rotation = shortened(qkv.rotation, qkv.fused.dtype) if exact else qkv.rotation
    operands = {
        # Padding would cost a kernel in each layer, so every warp reads a single token.
        "fused": qkv.fused if tokens == 1 else padded(qkv.fused),
        "cos": padded(rotation.cos),
        "sin": padded(rotation.sin),
        "cache_indices": padded(cache_indices, page_count * page_size),
        "work": work,
    }
    if qkv.q_norm is not None:
        assert qkv.k_norm is not None and qkv.k_norm.eps == qkv.q_norm.eps
        operands["q_scale"] = qkv.q_norm.scale
        operands["k_scale"] = qkv.k_norm.scale

    def run(*arrays: Any) -> None:
        *sources, cache, q, (staging, *narrow) = arrays
        refs = dict(zip(operands, sources, strict=True))
        first = lax.axis_index("tokens") * height
        own = pl.ds(first, height)
        kv_head = lax.axis_index("kv_head")
        head = lax.axis_index("head")  # The queries, then the key, then the value.
        halves = (pl.ds(0, half), pl.ds(half, half))

        def read_row(ref: Any) -> jax.Array:
            row = load(ref, matrix.reduce(0)).astype(jnp.float32)
            return spread(row, (height, half), 1, matrix)

        def read_half(span: Any) -> jax.Array:
            if tokens == 1:
                return read_row(refs["fused"].at[0, kv_head, head, span])
            return load(refs["fused"].at[own, kv_head, head, span], matrix).astype(jnp.float32)

        def read_scale(span: Any) -> jax.Array:
            q_scale = read_row(refs["q_scale"].at[span])
            k_scale = read_row(refs["k_scale"].at[span])
            return jnp.where(head < group, q_scale, k_scale)

        def write_token(token: jax.Array, cache_index: jax.Array) -> jax.Array:
            page = lax.div(cache_index, page_size)
            keys_or_values = (page * kv_heads + kv_head) * 2 + (head - group)
            line = keys_or_values * page_size + lax.rem(cache_index, page_size)

            @pl.when(page < page_count)
            def _write() -> None:
                if narrow:
                    plgpu.copy_smem_to_gmem(narrow[0].at[token, :head_dim], cache.at[line])
                else:
                    plgpu.copy_smem_to_gmem(staging.at[pl.ds(token, 1)], cache.at[pl.ds(line, 1)])

            return refs["cache_indices"][first + lax.min(token + 1, height - 1)]

        work_start = ((lax.axis_index("tokens") * kv_heads + kv_head) * heads + head) * PREFETCHED

        @pl.when(work_start < len(work))
        def _prefetch() -> None:
            plgpu.async_prefetch(refs["work"].at[pl.ds(work_start, PREFETCHED)])

        # Read first, so that the wait for it overlaps the waits for the other loads.
        first_index = refs["cache_indices"][first]
        cos = load(refs["cos"].at[own], matrix)
        sin = load(refs["sin"].at[own], matrix)
        plain = [read_half(span) for span in halves]
        low, high = plain
        if qkv.q_norm is not None:
            mean_square = (low * low + high * high).sum(axis=1) * (1 / head_dim)
            factor = spread(lax.rsqrt(mean_square + qkv.q_norm.eps), low.shape, 0, matrix)
            low = low * factor * read_scale(halves[0])
            high = high * factor * read_scale(halves[1])
            if exact:
                low, high = (x.astype(qkv.fused.dtype).astype(jnp.float32) for x in (low, high))
        rotated = [low * cos - high * sin, high * cos + low * sin]
        for span, query_or_key, value in zip(halves, rotated, plain, strict=True):
            result = jnp.where(head <= group, query_or_key, value)
            store(staging.at[:, span], result.astype(staging.dtype))
        if narrow:  # Read again, since the conversion takes two numbers at a time.
            whole = load(staging, row_for_each_warp(head_dim)).astype(jnp.float32)
            store(narrow[0].at[:, :head_dim], kv.stored(whole, pages.dtype))
        plgpu.commit_smem()

        @pl.when(head < group)
        def _queries() -> None:
            plgpu.copy_smem_to_gmem(staging, q.at[kv_head, own, head])

        @pl.when(head >= group)
        def _keys_or_values() -> None:
            lax.fori_loop(0, height, write_token, first_index)

        plgpu.wait_smem_to_gmem(0, wait_read_only=True)

    def rotate_and_write(*arrays: Any) -> None:
        buffers = [plgpu.SMEM((height, head_dim), qkv.fused.dtype)]
        if pages.dtype == kv.FP8:  # A copy starts at a multiple of 128 bytes.
            buffers.append(plgpu.SMEM((height, max(head_dim, 128)), pages.dtype))
        pl.run_scoped(functools.partial(run, *arrays), buffers)

    cache = jax.new_ref(pages.reshape(-1, head_dim))
    # Not `plgpu.kernel`, which in jax 0.10 cannot write to an operand.
    by_head = pl.kernel(
        rotate_and_write,
        out_type=jax.ShapeDtypeStruct((kv_heads, stored_tokens, group, head_dim), qkv.fused.dtype),
        mesh=plgpu.Mesh(
            grid=(pl.cdiv(tokens, height), kv_heads, heads),
            grid_names=("tokens", "kv_head", "head"),
        ),
        compiler_params=compiler_params(approx_math=True),
    )(*operands.values(), cache)
    # Attention swaps the axes back, and XLA drops both swaps.
    return by_head.swapaxes(0, 1)[:tokens], jax.freeze(cache).reshape(pages.shape)
