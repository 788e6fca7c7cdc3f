"""The engine's own programs for a Hopper GPU, lowered on any machine."""

import dataclasses
import re

import pytest

from jaxserve.config import EngineConfig
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.models.weights.summary import describe_quantization
from jaxserve.ops.backend import Backend
from jaxserve.runtime.runner import Runner, _executor
from tests.fp8.reference import FP8, wide
from tests.tiny import make_checkpoint

HOPPER = Backend("hopper", 132)
SIZES = dict(hidden_size=256, intermediate_size=512, head_dim=64, moe_intermediate_size=256)
WIDENED = re.compile(r"convert .*tensor<([\dx]+)xf8E4M3FN>\) -> ")


def on_hopper(folder, **options):
    config = EngineConfig(folder, devices="cpu", dtype="bfloat16", **FP8, **options)
    runner = Runner(config, Checkpoint.of(config))
    backend = dataclasses.replace(HOPPER, exact=config.batch_invariant)
    return runner.blueprint, dataclasses.replace(runner.geometry, backend=backend)


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("qwen3", {}),
        wide("qwen3_moe", dict(batch_invariant=True)),
        wide("qwen3", dict(tensor_parallel_size=2, enable_lora=True)),
    ],
    ids=str,
)
def test_no_step_dequantizes_a_weight(tmp_path, family, options):
    blueprint, geometry = on_hopper(make_checkpoint(tmp_path, family, **SIZES), **options)
    assert "the hopper kernels multiply them" in describe_quantization(blueprint, HOPPER)

    def widened(geometry, key):
        """The shapes of FP8 arrays that XLA widens, other than a step's few rows."""
        traced = _executor(blueprint, geometry).trace(key)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return [shape for shape in WIDENED.findall(text) if not shape.startswith(("8x", "16x"))]

    assert not widened(geometry, ("forward", 16))
    assert not widened(geometry, ("sample", geometry.row_buckets[0]))
    assert widened(dataclasses.replace(geometry, backend=Backend()), ("forward", 16))


def test_the_log_counts_the_weights_that_the_kernels_cannot_take(tmp_path):
    folder = make_checkpoint(tmp_path, "qwen3", **SIZES | dict(intermediate_size=96))
    assert "cannot take 2," in describe_quantization(on_hopper(folder)[0], HOPPER)
