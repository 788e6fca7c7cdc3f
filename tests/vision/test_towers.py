"""The towers alone in bfloat16, at the published width. The engine's tests cover float32."""

import jax
import numpy as np
import pytest
import torch

from jaxserve.models.towers.patches import patchify
from jaxserve.vision.config import ImageConfig
from tests.models import dense
from tests.tiny import make_checkpoint, reference_model
from tests.vision.reference import IMAGE, noise, qwen_inputs

PUBLISHED = {
    "qwen2_vl": dict(embed_dim=1280, num_heads=16, mlp_ratio=4),
    "qwen2_5_vl": dict(hidden_size=1280, num_heads=16, intermediate_size=3420),
}


@pytest.mark.parametrize(
    "family, size, bucket, platform",
    [
        ("qwen2_5_vl", (168, 140), 32, "cpu"),
        pytest.param("qwen2_5_vl", (868, 644), 768, "gpu", marks=pytest.mark.gpu),
        pytest.param("qwen2_vl", (868, 644), 768, "gpu", marks=pytest.mark.gpu),
    ],
)
def test_bfloat16_is_close_to_float32_transformers(tmp_path, family, size, bucket, platform):
    folder, image = make_checkpoint(tmp_path, family, vision_config=PUBLISHED[family]), noise(*size)
    _, inputs = qwen_inputs(folder, [IMAGE], [image], max_pixels=602112)
    with torch.no_grad():
        tower = reference_model(folder).model.visual
        expected = tower(inputs["pixel_values"], inputs["image_grid_thw"]).pooler_output.numpy()

    with jax.default_device(jax.devices(platform)[0]):
        blueprint, leaves = dense.load(folder, "bfloat16")
        config = ImageConfig.read(folder, blueprint.config.vision, None, {})
        patches, order = patchify(np.asarray(image)[None], config.tower, bucket)
        run = jax.jit(lambda tower, patches: tower(patches, config.gain, config.offset))
        ours = np.asarray(run(blueprint.bind(leaves).vision, patches), np.float32)[: len(order)]
    assert np.abs(ours - expected[order]).mean() < 0.02 * np.abs(expected).mean()
