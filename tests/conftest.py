"""Fixtures for all tests. Nothing here may import the server's libraries or start JAX on import."""

import functools
import gc
import importlib.metadata
import importlib.util
import os
import shutil
import subprocess

import pytest

from tests.engines import ROOMY, SMOL, TIGHT, assert_clean

# PyTorch's threads spin while they wait for each other, and on a busy machine they mostly wait.
os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
# Imports and tracing make millions of objects that live on, and each collection visits them.
gc.set_threshold(50_000, 20, 20)

# Workers take files in this order, and then the rest, so that none is left with a long one.
LONGEST_FIRST = (
    "tests/parallel/test_ray.py",
    "tests/engine/test_smollm.py",
    "tests/parallel/",
    "tests/vision/test_smolvlm.py",
    "tests/server/",
    "tests/integrations/",
    "tests/test_install.py",
    "tests/trainer/",
    "tests/vision/",
    "tests/engine/",
)


@functools.cache
def has_gpu():
    platforms = os.environ.get("JAX_PLATFORMS") or "cuda"
    if not ("cuda" in platforms or "gpu" in platforms) or not shutil.which("nvidia-smi"):
        return False
    cards = subprocess.run(["nvidia-smi", "-L"], capture_output=True, text=True).stdout
    return "GPU" in cards and importlib.util.find_spec("jax_plugins") is not None


def compile_quickly():
    """Most programs here barely run, so optimizing them would be most of the tests' time.

    It is set in the environment, so that the workers and the processes that they start all find
    each other's programs in the engine's cache.
    """
    os.environ.setdefault("JAX_DISABLE_MOST_OPTIMIZATIONS", "1")
    # XLA's plainer code generator takes a third of the time. A flag that XLA lacks is fatal.
    if importlib.metadata.version("jaxlib").startswith("0.10."):
        flags = "--xla_cpu_use_fusion_emitters=false --xla_cpu_parallel_codegen_split_count=1"
        os.environ.setdefault("XLA_FLAGS", flags)


# JAX reads its variables when imported, which a folder's conftest.py may do before any hook runs.
if not has_gpu():
    compile_quickly()


def pytest_configure():
    import jax

    jax.config.update("jax_num_cpu_devices", 4)  # for tensor parallelism
    # Whoever starts JAX picks its allocator. Left to a test module, JAX takes most of the card.
    if has_gpu():
        from jaxserve.runtime.devices.mesh import local_devices

        local_devices(None)


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    def place(item):
        return [*map(item.nodeid.startswith, LONGEST_FIRST), True].index(True)

    items.sort(key=place)
    for item in items:
        if item.get_closest_marker("gpu") and not has_gpu():
            item.add_marker(pytest.mark.skip(reason="needs an NVIDIA GPU and jaxserve[cuda]"))


def pytest_collection_finish():
    gc.freeze()  # Tests that look for leaks need not walk all that was imported.


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """A two-layer Llama. Copy the folder before editing it."""
    from tests.tiny import make_checkpoint

    return make_checkpoint(tmp_path_factory.mktemp("tiny_checkpoint"))


@pytest.fixture(scope="session")
def engines():
    """`engines(model, **options)` gives an `LLM` on the CPU, built once for all the tests."""
    from jaxserve import LLM

    built = {}

    def engine(model, **options):
        key = str(model), repr(sorted(options.items()))
        if key not in built:
            built[key] = LLM(model, devices="cpu", **options)
        return built[key]

    yield engine
    for llm in built.values():
        llm.close()


@pytest.fixture
def borrow(engines):
    """Like `engines`, but the prefix cache starts empty and the test must leave nothing behind."""
    borrowed = []

    def engine(model, **options):
        borrowed.append(engines(model, **options))
        borrowed[-1].reset_prefix_cache()
        return borrowed[-1]

    yield engine
    for llm in borrowed:
        assert_clean(llm)


@pytest.fixture
def tiny_llm(borrow, tiny_checkpoint):
    return borrow(tiny_checkpoint, **ROOMY)


@pytest.fixture
def tight_llm(borrow, tiny_checkpoint):
    return borrow(tiny_checkpoint, **TIGHT)


@pytest.fixture
def smol_llm(borrow):
    return borrow(SMOL, **ROOMY)
