import functools

import pytest

from tests.tiny import make_checkpoint


@pytest.fixture(scope="package")
def tiny(tmp_path_factory):
    """`tiny(family, seed)` gives a checkpoint, made once."""

    @functools.cache
    def checkpoint(family="qwen2", seed=0):
        return make_checkpoint(tmp_path_factory.mktemp(family), family, seed)

    return checkpoint
