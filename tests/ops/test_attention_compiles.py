"""The attention and expert kernels, compiled to machine code for cards that need not be present.

It takes XLA's CUDA plugin and NVIDIA's assembler, and no driver: see docs/kernels.md.
"""

import functools
import importlib.util

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import topologies

from jaxserve.ops.attention import Attention, kv
from jaxserve.ops.backend import Backend
from tests.ops import test_exact_products, test_experts, test_hopper_write
from tests.ops.kernels import needs_triton
from tests.ops.test_product import Case

pytestmark = pytest.mark.skipif(
    not all(map(importlib.util.find_spec, ["jax_plugins", "nvidia"])),
    reason="needs jax-cuda13-plugin and nvidia-cuda-nvcc",
)

# The name, the compute capability, and the KiB of shared memory that a thread block may have.
CARDS = {
    "sm_80": ("NVIDIA A100-SXM4-80GB", 8, 0, 163),
    "sm_89": ("NVIDIA L4", 8, 9, 99),
    "sm_90": ("NVIDIA H100 80GB HBM3", 9, 0, 227),
    "sm_120": ("NVIDIA RTX PRO 6000", 12, 0, 99),
}
# kv_heads, group, head_dim, page_size, tokens, rows, and any window. Prefill has the tallest tiles.
PROGRAMS = {
    "decode": (4, 7, 128, 32, 256, 256),
    "prefill": (4, 7, 128, 32, 2048, 256),
    "prefill in a window": (8, 4, 128, 16, 2048, 256, 4096),
    "large heads": (4, 2, 256, 64, 2048, 256),
    "large heads in a window": (1, 4, 256, 32, 2048, 256, 512),
}


def compile_on(function, shapes, name, major, minor, shared_kib, donated=()):
    description = f"""
        platform_name: "CUDA"
        device_description_str: "{name}"
        gpu_device_info {{
            cuda_compute_capability {{
                major: {major}
                minor: {minor}
                feature_extension: {"ACCELERATED_FEATURES" if major >= 9 else "NONE"}
            }}
            shared_memory_per_block_optin: {shared_kib * 1024}
            shared_memory_per_core: {(shared_kib + 1) * 1024}
            shared_memory_per_block: 49152
            registers_per_core_limit: 65536 registers_per_block_limit: 65536
            threads_per_block_limit: 1024 threads_per_core_limit: 1536 threads_per_warp: 32
            block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
            core_count: 108 fpus_per_core: 64 clock_rate_ghz: 1.4
            device_memory_size: 80000000000 memory_bandwidth: 2000000000000 l2_cache_size: 40000000
        }}"""
    jax.devices()  # loads the plugin
    topology = topologies.get_topology_desc("", "cuda", target_config=description, topology="1x1x1")
    sharding = jax.sharding.SingleDeviceSharding(topology.devices[0])
    shapes = jax.tree.map(lambda shape: shape.update(sharding=sharding), shapes)
    card = jax.sharding.AbstractDevice(name, num_cores=None, platform="gpu")
    with jax.sharding.use_abstract_mesh(jax.sharding.AbstractMesh((), (), abstract_device=card)):
        lowered = jax.jit(function, donate_argnums=donated).lower(*shapes)
    return lowered.compile({"xla_gpu_autotune_level": 0})


def compile_for(attention, *card, page_dtype=jnp.bfloat16):
    heads, head_dim = attention.kv_heads, attention.head_dim
    arguments = [
        ((attention.tokens, heads, attention.group, head_dim), jnp.bfloat16),
        (kv.pages_shape(1000, heads, attention.page_size, head_dim), page_dtype),
        ((attention.rows, 64), jnp.int32),
        ((attention.work_size,), jnp.int32),
    ]
    shapes = [jax.ShapeDtypeStruct(*argument) for argument in arguments]
    return compile_on(attention, shapes, *card).as_text()


@needs_triton
@pytest.mark.parametrize("card", ["sm_80", "sm_89", "sm_120"])
@pytest.mark.parametrize("program", PROGRAMS)
def test_ampere_compiles_and_fits_shared_memory(program, card):
    assert "triton" in compile_for(Attention("ampere", *PROGRAMS[program]), *CARDS[card])


@needs_triton
def test_too_little_shared_memory_is_noticed():
    with pytest.raises(jax.errors.JaxRuntimeError, match="Shared memory size limit exceeded"):
        compile_for(Attention("ampere", *PROGRAMS["decode"]), "NVIDIA L4", 8, 9, 16)


@pytest.mark.parametrize("program", PROGRAMS)
def test_hopper_compiles(program):
    assert "mosaic_gpu" in compile_for(Attention("hopper", *PROGRAMS[program]), *CARDS["sm_90"])


@pytest.mark.parametrize("program", PROGRAMS)
def test_exact_attention_compiles(program):
    attention = Attention("hopper", *PROGRAMS[program], exact=True)
    assert "mosaic_gpu" in compile_for(attention, *CARDS["sm_90"])


@pytest.mark.parametrize(
    "program, exact", [("decode", False), ("prefill", False), ("large heads", True)]
)
def test_attention_on_fp8_pages_compiles(program, exact):
    attention = Attention("hopper", *PROGRAMS[program], exact=exact)
    assert "mosaic_gpu" in compile_for(attention, *CARDS["sm_90"], page_dtype=kv.FP8)


@pytest.mark.parametrize("case", ["odd count", "prefill"])
def test_an_exact_write_to_fp8_pages_compiles(case):
    *inputs, pages, indices = test_hopper_write.arguments(*test_hopper_write.CASES[case])
    arrays = *inputs, pages.astype(kv.FP8), indices
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), arrays)
    write = functools.partial(test_hopper_write.write, exact=True)
    assert "mosaic_gpu" in compile_on(write, shapes, *CARDS["sm_90"]).as_text()


@pytest.mark.parametrize("rows", [8, 2048])
@pytest.mark.parametrize("use, inputs, outputs", test_exact_products.QWEN_7B)
def test_exact_products_compile_and_leave_nothing_to_cublas(use, inputs, outputs, rows):
    shapes = Case(use, rows, inputs, outputs).shapes()
    shapes = {name: jax.ShapeDtypeStruct(size, jnp.bfloat16) for name, size in shapes.items()}
    linear = test_exact_products.linear(Backend("hopper", 132, exact=True), use)
    text = compile_on(linear, [shapes], *CARDS["sm_90"]).as_text()
    assert "mosaic_gpu" in text and "__cublas" not in text and " dot(" not in text


@pytest.mark.parametrize(("tokens", "inner"), [(1, 768), (256, 768), (8192, 768), (256, 192)])
def test_the_experts_compile_within_the_estimate_of_their_memory(tokens, inner):
    backend = test_experts.HOPPER
    shapes = test_experts.shapes(tokens, **test_experts.QWEN3_30B | dict(inner=inner))
    compiled = compile_on(backend.experts, shapes, *CARDS["sm_90"])
    assert "mosaic_gpu" in compiled.as_text()
    estimate = backend.experts_workspace(8 * tokens, 128, inner, 2048, jnp.bfloat16)
    assert 0 < compiled.memory_analysis().temp_size_in_bytes <= estimate
