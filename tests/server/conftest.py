import pytest

from tests.engines import SMOL
from tests.server.harness import ROOMY, TIGHT, Server


@pytest.fixture(scope="session")
def smol_server(tmp_path_factory):
    with Server(tmp_path_factory.mktemp("server"), SMOL, ROOMY) as server:
        yield server


@pytest.fixture(scope="session")
def tight_server(tmp_path_factory, tiny_checkpoint):
    limits = "--max-body-bytes 2000000 --max-queued-sequences 64"
    with Server(tmp_path_factory.mktemp("server"), tiny_checkpoint, f"{TIGHT} {limits}") as server:
        yield server


def left_clean(server):
    logged = len(server.log.read_text())
    yield server
    server.wait_until_empty()
    log = server.log.read_text()[logged:]
    assert "Traceback" not in log or "the device fell off" in log, log


@pytest.fixture
def smol(smol_server):
    """SmolLM2's real weights."""
    yield from left_clean(smol_server)


@pytest.fixture
def tight(tight_server):
    """A tiny random model in a pool that is too small."""
    yield from left_clean(tight_server)
