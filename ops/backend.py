"""Chooses every kernel. The model says what to compute, and never how."""

from __future__ import annotations

import importlib.util
import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike

from jaxserve.ops.attention import kv
from jaxserve.ops.collectives import shard_start, sum_shards
from jaxserve.ops.exact import xla as exact_xla
from jaxserve.ops.exact.arithmetic import rounded, settle
from jaxserve.ops.experts import exact as exact_experts
from jaxserve.ops.experts import mixture
from jaxserve.ops.experts.routing import Routing, route
from jaxserve.ops.linear import xla
from jaxserve.ops.linear.blocks import Blocks, Shape, choose_blocks, narrow_blocks
from jaxserve.ops.linear.low_rank import Factors, keep_own
from jaxserve.ops.norm import Norm, rms_norm

# Fastest first. Each is a module of `ops.attention`.
KERNELS = ("hopper", "ampere", "xla")


@jax.tree_util.register_static
@dataclass(frozen=True)
class Backend:
    """The kernels of one kind of device. XLA computes whatever they do not cover.

    Kernels are imported when first used, because importing Pallas is slow.
    """

    kernel: str = "xla"  # one of KERNELS; "hopper" also has fused products
    multiprocessors: int = 0
    exact: bool = False  # whether a row's bits must not depend on the rows beside it

    @classmethod
    def choose(
        cls,
        requested: str,
        device: jax.Device,
        dtype: DTypeLike,
        head_dim: int,
        group: int,
        exact: bool = False,
        page_dtype: DTypeLike | None = None,  # if not `dtype`
    ) -> Backend:
        kernel = choose_kernel(requested, device, dtype, head_dim, group)
        if kernel == "ampere" and page_dtype == kv.FP8:
            raise ValueError(
                "kv_cache_dtype='fp8' is not supported by the ampere attention kernel: "
                "leave it out, or take the far slower attention_kernel='xla'"
            )
        if exact and kernel != "hopper" and device.platform != "cpu":
            obstacle = _obstacle("hopper", device, dtype, head_dim, group)
            raise ValueError(
                "on a GPU, batch_invariant=True takes the hopper kernels, which need "
                + (obstacle or f"attention_kernel='auto', not {requested!r}")
            )
        return cls(kernel, device.core_count if kernel == "hopper" else 0, exact)

    def norm(self, x: jax.Array, norm: Norm) -> jax.Array:
        """The RMS norm of x [rows, width], where no product follows that could apply it."""
        if not self.exact:
            return rms_norm(x, norm)
        if self.kernel == "hopper" and x.shape[1] % 64 == 0:
            from jaxserve.ops.exact import hopper_norm

            return hopper_norm.rms_norm(x, norm)
        return exact_xla.rms_norm(x, norm)

    def add(self, x: jax.Array, y: jax.Array) -> jax.Array:
        return exact_xla.add(x, y) if self.exact else x + y

    def gelu_gate(self, sums: jax.Array) -> jax.Array:
        """gelu(gate) * up, which no product fuses: [rows, 2 * inner] to [rows, inner]."""
        return exact_xla.gelu_gate(sums) if self.exact else xla.gate(sums, jax.nn.gelu)

    def linear(
        self,
        x: jax.Array,  # [rows, inputs]
        weight: jax.Array,  # [..., inputs]; if `gated`, [2, outputs, inputs]
        bias: jax.Array | None = None,  # [...]
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: jax.Array | None = None,  # [rows, outputs]
        all_reduce: bool = False,  # each device has a slice of the inputs
        dtype: DTypeLike | None = None,  # of the result, if not that of x
    ) -> jax.Array:  # [rows, outputs]
        """`residual + gate(norm(x) @ weight.T + bias)`, without the parts that are not given."""
        if self.exact:  # It has one device, and so no all-reduce.
            x = x if norm is None else self.norm(x, norm)
            return self._exact_linear(
                x, weight, bias, gated, residual, x.dtype if dtype is None else dtype
            )
        if norm is not None and norm.weight.dtype != x.dtype:  # The kernels read a scale like x.
            x = rms_norm(x, norm)
            norm = None
        rows, inputs = x.shape
        outputs = math.prod(weight.shape[1 if gated else 0 : -1])
        # A gate needs whole sums, so no kernel may apply it before an all-reduce.
        can_fuse = self.kernel == "hopper" and inputs % 64 == 0 and not (gated and all_reduce)
        # matvec has one addend, which it adds after the gate and before the all-reduce.
        addend_fits = bias is None or not (gated or all_reduce or residual is not None)
        if can_fuse and rows == 1 and outputs % 4 == 0 and addend_fits:
            return _matvec(x, weight, bias, norm, gated, residual, all_reduce, dtype)

        blocks = None
        # The kernel applies the gate to its own sums, with nothing added to them.
        if can_fuse and dtype is None and not (gated and bias is not None):
            shape = Shape(rows, inputs, outputs, halves=2 if gated else 1)
            # The kernel scales x before it divides by the norm, which could overflow a float16.
            may_fuse_norm = norm is not None and x.dtype == jnp.bfloat16
            blocks = choose_blocks(shape, self.multiprocessors, may_fuse_norm)
        if blocks is not None and not all_reduce:
            return _product(x, weight, blocks, norm, gated, bias, residual)

        if blocks is not None:
            y = _product(x, weight, blocks, norm)
        else:
            y = xla.product(x if norm is None else rms_norm(x, norm), weight, dtype)
        return finish(y, bias, gated, residual, all_reduce)

    def adapted_linear(
        self,
        factors: Factors,
        uses: jax.Array,  # [rows, adapters] bool
        x: jax.Array,
        weight: jax.Array,
        bias: jax.Array | None = None,
        *,
        norm: Norm | None = None,
        gated: bool = False,
        residual: jax.Array | None = None,
        all_reduce: bool = False,
        dtype: DTypeLike | None = None,
    ) -> jax.Array:
        """`linear`, with each row's LoRA adapter added to the weight.

        The adapters read the normed x, so the norm is never fused.
        """
        assert dtype is None
        if norm is not None:
            x = rms_norm(x, norm)
        shrunk = self.shrink(x, factors.a, uses)
        rows, inputs = x.shape
        is_fusable = not (all_reduce or (gated and bias is not None))
        if self.kernel == "hopper" and rows > 1 and is_fusable:
            outputs = math.prod(weight.shape[1 if gated else 0 : -1])
            shape = Shape(rows, inputs, outputs, halves=2 if gated else 1)
            blocks = choose_blocks(shape, self.multiprocessors, may_fuse_norm=False)
            if blocks is not None and blocks.can_take_extra(shrunk.shape[1]):
                return _product(x, weight, blocks, None, gated, bias, residual, (shrunk, factors.b))
        y = self._sum_of_products(x, weight, shrunk, factors.b)
        return finish(y, bias, gated, residual, all_reduce)

    def shrink(self, x: jax.Array, a: jax.Array, uses: jax.Array) -> jax.Array:
        """LoRA's first product [rows, columns], with zeros in the columns of other adapters."""
        blocks = None
        if self.kernel == "hopper" and len(x) > 1:
            blocks = narrow_blocks(Shape(len(x), x.shape[1], len(a)), self.multiprocessors)
        if blocks is None:
            return keep_own(xla.product(x, a), uses)
        from jaxserve.ops.linear.product import split_sums

        total = sum(split_sums(x, a[None], blocks).astype(jnp.float32))
        return keep_own(jnp.asarray(total, x.dtype), uses)

    def route(
        self, logits: jax.Array, top_k: int, normalize: bool, replayed: jax.Array | None = None
    ) -> Routing:
        """See `ops.experts.routing.route`."""
        return (exact_experts.route if self.exact else route)(logits, top_k, normalize, replayed)

    def experts(
        self,
        x: jax.Array,  # [tokens, hidden]
        gate_up: jax.Array,  # [experts, 2, inner, hidden]; each device has a slice of `inner`
        down: jax.Array,  # [experts, 1, hidden, inner]
        routing: Routing,
    ) -> jax.Array:  # [tokens, hidden]
        """For each token, the sum of its experts' results, each times its share."""
        return mixture.mix(self.kernel, self.multiprocessors, self.exact, x, gate_up, down, routing)

    def experts_workspace(
        self, choices: int, count: int, inner: int, hidden: int, dtype: DTypeLike
    ) -> int:
        """About the bytes that `experts` needs for so many choices, whatever they are."""
        return mixture.workspace(self.kernel, choices, count, inner, hidden, dtype)

    def _exact_linear(
        self,
        x: jax.Array,
        weight: jax.Array,
        bias: jax.Array | None,
        gated: bool,
        residual: jax.Array | None,
        dtype: DTypeLike,
    ) -> jax.Array:
        if gated and bias is not None:  # The kernel adds nothing before its gate.
            sums = self._exact_linear(x, weight, bias, False, None, x.dtype)
            y = rounded(exact_xla.gate(settle(sums)), dtype)
            return y if residual is None else self.add(residual, y)
        weight = weight.reshape(2 if gated else 1, -1, x.shape[1])
        bias = None if bias is None else bias.ravel()
        if self.kernel == "hopper":
            from jaxserve.ops.exact import hopper

            return hopper.linear(self.multiprocessors, x, weight, bias, residual, dtype)
        return exact_xla.linear(x, weight, bias, residual, dtype)

    def _sum_of_products(
        self, x: jax.Array, weight: jax.Array, shrunk: jax.Array, b: jax.Array
    ) -> jax.Array:
        """`x @ weight.T + shrunk @ b.T` in float32. A rounded sum would absorb a small update."""
        rows, inputs = x.shape
        outputs = math.prod(weight.shape[:-1])
        if self.kernel == "hopper" and inputs % 64 == 0:
            if rows == 1 and outputs % 4 == 0:
                return _matvec(x, weight, None, None, False, xla.product(shrunk, b), False)
            blocks = choose_blocks(Shape(rows, inputs, outputs), self.multiprocessors, False)
            if blocks is not None:
                return _product(x, weight, blocks, None, residual=xla.product(shrunk, b))
        total = xla.product(x, weight, jnp.float32) + xla.product(shrunk, b, jnp.float32)
        return total.astype(x.dtype)


XLA = Backend()


def finish(
    y: jax.Array, bias: jax.Array | None, gated: bool, residual: jax.Array | None, all_reduce: bool
) -> jax.Array:
    """What follows a product, where no kernel has fused it."""
    if all_reduce:
        y = sum_shards(y)
    if bias is not None:
        y += bias.reshape(-1)
    if gated:
        y = xla.gate(y)
    return y if residual is None else residual + y


def _product(
    x: jax.Array,
    weight: jax.Array,
    blocks: Blocks,
    norm: Norm | None,
    gated: bool = False,
    bias: jax.Array | None = None,
    residual: jax.Array | None = None,
    extra: tuple[jax.Array, jax.Array] | None = None,
) -> jax.Array:
    from jaxserve.ops.linear.product import product

    weight = weight.reshape(2 if gated else 1, -1, x.shape[1])
    bias = None if bias is None else bias.ravel()
    if extra is not None:
        extra = extra[0], extra[1].reshape(*weight.shape[:2], -1)
    return product(x, weight, blocks, norm=norm, bias=bias, residual=residual, extra=extra)


def _matvec(
    x: jax.Array,
    weight: jax.Array,
    bias: jax.Array | None,
    norm: Norm | None,
    gated: bool,
    residual: jax.Array | None,
    all_reduce: bool,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    from jaxserve.ops.linear.matvec import matvec

    addend = bias if residual is None else residual
    if all_reduce and addend is not None:
        # Only the first device adds it, so that the sum has it once.
        addend = jnp.where(shard_start(1) == 0, addend, 0)
    y = matvec(x, weight, norm=norm, gated=gated, addend=addend, dtype=dtype)
    return sum_shards(y) if all_reduce else y


def choose_kernel(
    requested: str, device: jax.Device, dtype: DTypeLike, head_dim: int, group: int
) -> str:
    """The kernel to use: the one requested, or for "auto" the fastest that can run."""
    if requested == "auto":
        return next(k for k in KERNELS if not _obstacle(k, device, dtype, head_dim, group))
    if requested not in KERNELS:
        raise ValueError(
            f"attention kernel {requested!r} is unknown: use 'auto' or one of {KERNELS}"
        )
    if obstacle := _obstacle(requested, device, dtype, head_dim, group):
        raise ValueError(f"attention kernel {requested!r} needs {obstacle}: use 'auto'")
    return requested


def has_triton() -> bool:
    return importlib.util.find_spec("jax.experimental.pallas.triton") is not None


def _obstacle(
    kernel: str, device: jax.Device, dtype: DTypeLike, head_dim: int, group: int
) -> str | None:
    if kernel == "xla":
        return None
    # CPUs have no compute capability, and AMD's is a name such as "gfx942".
    major = str(getattr(device, "compute_capability", "")).partition(".")[0]
    generation = int(major) if major.isdigit() else 0
    if kernel == "hopper" and generation != 9:
        return f"an NVIDIA GPU of compute capability 9, not {device.device_kind}"
    if generation < 8:
        return f"an NVIDIA GPU of compute capability 8 or more, not {device.device_kind}"
    if jnp.dtype(dtype) not in (jnp.bfloat16, jnp.float16):
        return f"dtype bfloat16 or float16, not {jnp.dtype(dtype).name}"
    if head_dim not in (64, 128, 256):
        return f"a head size of 64, 128 or 256, not {head_dim}"
    most = 32 if kernel == "ampere" and head_dim > 128 else 64  # the rows of a tile
    if group > most:
        return f"at most {most} query heads for each KV head, not {group}"
    if kernel == "ampere" and not has_triton():
        return f"Pallas's Triton backend, which jax 0.11 has and jax {jax.__version__} lacks"
    return None
