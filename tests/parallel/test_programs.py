"""What the devices send each other, read from the compiled programs."""

import dataclasses
import re

import pytest

from jaxserve.config import EngineConfig
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.ops.backend import Backend
from jaxserve.runtime.runner import Runner
from tests.engines import TIGHT
from tests.tiny import VOCAB_SIZE, make_checkpoint

LAYERS, WIDTH = 3, 256
COLLECTIVE = re.compile(
    r"= (.+?) (all-reduce|all-gather|all-to-all|reduce-scatter|collective-\w+)(?:-start)?\("
)
RESIDUAL = re.compile(rf"stablehlo.add .*: tensor<16x{WIDTH}x(bf16|f32)>")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return make_checkpoint(
        tmp_path_factory.mktemp("wide"),
        num_hidden_layers=LAYERS,
        hidden_size=WIDTH,
        intermediate_size=128,
    )


def runner(folder, size, **options):
    config = EngineConfig(folder, devices="cpu", tensor_parallel_size=size, **TIGHT, **options)
    return Runner(config, Checkpoint.open(folder))


def collectives(programs, key):
    found = COLLECTIVE.findall(programs.compiled(key).as_text())
    return [(kind, re.sub(r"\{.*?\}", "", shape)) for shape, kind in found]


def test_a_layer_takes_two_all_reduces_and_only_logits_are_gathered(folder):
    programs = runner(folder, 4).executor
    activations = ("all-reduce", f"f32[16,{WIDTH}]")
    # One more looks up the embeddings, and that of the last MLP is in `sample`.
    assert collectives(programs, ("forward", 16)) == [activations] * 2 * LAYERS
    assert collectives(programs, ("sample", 16)) == [
        activations,
        ("all-gather", f"f32[16,{VOCAB_SIZE}]"),
    ]
    write = next(key for key in programs.programs if key[0].startswith("write_float"))
    for key in [("copy", 16), ("draw", 16), ("rank", 16), write]:
        assert collectives(programs, key) == []
    # The pages are written in place.
    memory = programs.compiled(("forward", 16)).memory_analysis()
    assert memory.alias_size_in_bytes >= programs.shapes["kv"][0][0].size * 4 * LAYERS // 4


def test_a_mesh_of_one_sends_nothing(folder):
    programs = runner(folder, 1).executor
    for key in [("forward", 16), ("sample", 16)]:
        assert not re.search("all_reduce|all_gather", programs.trace(key).lower().as_text())


def hopper_step(folder, size):
    from jaxserve.models.weights import blueprint as weights
    from jaxserve.runtime.runner import _executor

    geometry = runner(folder, size, dtype="bfloat16").geometry
    geometry = dataclasses.replace(geometry, backend=Backend("hopper", 132))
    programs = _executor(weights.build(geometry.model, geometry.dtype, geometry.mesh), geometry)
    return programs.trace(("forward", 16)).lower(lowering_platforms=("cuda",)).as_text()


def test_the_sharded_step_lowers_for_cuda_with_the_kernel(folder):
    text = hopper_step(folder, 2)
    assert "mosaic_gpu" in text and "all_reduce" in text
    assert RESIDUAL.search(text)


def test_on_one_device_the_products_add_the_residual_themselves(folder):
    assert not RESIDUAL.search(hopper_step(folder, 1))
