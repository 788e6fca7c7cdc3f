"""Qwen3.5 against transformers."""

import numpy as np
import pytest

from tests import tiny
from tests.models import dense

TOKENS = np.random.default_rng(0).integers(8, tiny.VOCAB_SIZE, 150).tolist()


@pytest.mark.parametrize("family", ["qwen3_5_text", "qwen3_5", "qwen3_5_moe_text", "qwen3_5_moe"])
def test_logprobs_match_transformers(tmp_path, family):
    folder = tiny.make_checkpoint(tmp_path, family)
    wanted = tiny.reference_logprobs(folder, TOKENS)
    np.testing.assert_allclose(dense.logprobs(folder, TOKENS), wanted, atol=1e-3)
