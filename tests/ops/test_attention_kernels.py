"""The GPU kernels without a GPU: lowered for CUDA, and run in Pallas's interpreters."""

import functools

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxserve.ops.attention import Attention, hopper, kv
from tests.ops.attention_cases import lay_out, prefix, row, worst_error
from tests.ops.kernels import interpreted, needs_interpreter, needs_triton

SHAPES = {
    "one row": (jnp.bfloat16, (4, 7, 128, 32, 1, 1)),
    "decode": (jnp.float16, (3, 3, 64, 16, 256, 256)),
    "prefill": (jnp.bfloat16, (1, 6, 128, 64, 8192, 256)),
    "large heads in a window": (jnp.bfloat16, (4, 2, 256, 32, 2048, 256, 1024)),
}
MIXED = [prefix(200, row(1), row(57), row(70)), row(16), row(75, 23)]


def lower_for_cuda(kernel, shape):
    dtype, sizes = SHAPES[shape]
    attention = Attention(kernel, *sizes)
    kv_heads, group, head_dim, page_size, tokens, rows, *_ = sizes
    traced = jax.jit(attention).trace(
        jax.ShapeDtypeStruct((tokens, kv_heads, group, head_dim), dtype),
        jax.ShapeDtypeStruct(kv.pages_shape(1000, kv_heads, page_size, head_dim), dtype),
        jax.ShapeDtypeStruct((rows, 64), jnp.int32),
        jax.ShapeDtypeStruct((attention.work_size,), jnp.int32),
    )
    return traced.lower(lowering_platforms=("cuda",)).as_text()


@pytest.mark.parametrize("shape", SHAPES)
def test_hopper_lowers(shape):
    assert "mosaic_gpu" in lower_for_cuda("hopper", shape)


@pytest.mark.skipif(jax.__version_info__ < (0, 12), reason="the interpreter needs jax 0.12")
@pytest.mark.parametrize(
    "sizes, forest",
    [
        ((2, 7, 128, 32, 32, 8), MIXED),
        ((1, 3, 64, 16, 8, 8), [row(131, 8)]),
        ((1, 6, 64, 64, 1024, 4), [row(90, 50), row(3)]),
        ((1, 2, 256, 32, 32, 8, 190), MIXED),
        ((1, 3, 64, 16, 1024, 4, 21), [row(200, 70), row(3)]),
    ],
    ids=["mixed", "split chunk", "tall tiles", "large heads in a window", "short window"],
)
def test_hopper_in_the_interpreter(sizes, forest, capsys, monkeypatch):
    # A tiny card: quick to simulate, and its thread blocks must take several tiles each.
    monkeypatch.setattr(hopper, "RESIDENT", 4)
    monkeypatch.setattr(hopper, "WAVES", 1)
    attention = Attention("hopper", *sizes)
    with plgpu.force_gpu_interpret_mode(plgpu.InterpretGPUParams(detect_races=True)):
        assert worst_error(attention, lay_out(forest, attention.page_size), jnp.bfloat16) < 1e-2
    assert "RACE DETECTED" not in capsys.readouterr().out


@needs_interpreter
@pytest.mark.parametrize(
    "sizes, exact", [((1, 7, 128, 32, 32, 8), False), ((1, 3, 64, 16, 32, 8, 190), True)]
)
def test_fp8_pages_in_the_interpreter(sizes, exact, capsys, monkeypatch):
    monkeypatch.setattr(hopper, "RESIDENT", 2)
    monkeypatch.setattr(hopper, "WAVES", 1)
    attention = Attention("hopper", *sizes, exact=exact)
    batch = lay_out([row(300, 20), row(16)], attention.page_size)
    with interpreted():
        assert worst_error(attention, batch, jnp.bfloat16, fp8=True) < 1e-2
    assert "RACE DETECTED" not in capsys.readouterr().out


@needs_triton
@pytest.mark.parametrize("shape", SHAPES)
def test_ampere_lowers(shape):
    a100 = jax.sharding.AbstractDevice("NVIDIA A100-SXM4-80GB", num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=a100)):
        assert "triton" in lower_for_cuda("ampere", shape)


@needs_triton
@pytest.mark.parametrize(
    "sizes, forest",
    [
        ((2, 7, 128, 32, 32, 8), MIXED),
        ((1, 3, 64, 16, 8, 8), [row(131, 8)]),
        ((1, 2, 256, 32, 32, 8, 190), MIXED),
    ],
    ids=["mixed", "split chunk", "large heads in a window"],
)
def test_ampere_in_the_interpreter(sizes, forest, monkeypatch):
    monkeypatch.setattr(pl, "pallas_call", functools.partial(pl.pallas_call, interpret=True))
    attention = Attention("ampere", *sizes)
    assert worst_error(attention, lay_out(forest, attention.page_size), jnp.float16) < 1.5e-3
