"""Compiled programs on disk, under ~/.cache/jaxserve.

JAX's own cache is keyed by the lowered program, and lowering our GPU kernels takes longer than a
warm start may. So on a GPU executables are kept under a digest of all that went into them, and are
found without tracing anything. A CPU lowers little, and leaves the job to JAX.
"""

from __future__ import annotations

import functools
import hashlib
import logging
import os
import pickle
from collections.abc import Callable, Sequence
from pathlib import Path

import flax
import jax
import jaxlib
from jax.experimental import serialize_executable

from jaxserve.files import cache_home, write_to_cache

log = logging.getLogger("jaxserve")

_TRACING_OPTIONS = ("jax_enable_x64", "jax_default_matmul_precision", "jax_threefry_partitionable")


def enable_jax_cache() -> None:
    """Turns on JAX's cache, unless the caller has set it up already."""
    if jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(cache_home() / "xla"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)


class ExecutableCache:
    def __init__(self, devices: Sequence[jax.Device], *ingredients: object) -> None:
        """The `repr` of `ingredients` must cover all that the programs depend on besides code."""
        self._devices = devices
        setting = (
            ingredients,
            [(device.id, device.device_kind, device.client.platform_version) for device in devices],
            (jax.__version__, jaxlib.__version__, flax.__version__, _source_digest()),
            [jax.config.values.get(name) for name in _TRACING_OPTIONS],
            os.environ.get("XLA_FLAGS"),
        )
        name = hashlib.sha256(repr(setting).encode()).hexdigest()[:32]
        self._folder = cache_home() / "programs" / name

    def get(self, name: str, compile: Callable[[], jax.stages.Compiled]) -> jax.stages.Compiled:
        """A cache that cannot be read or written costs time, and nothing else."""
        file = self._folder / name
        try:
            code, inputs, outputs = pickle.loads(file.read_bytes())
            return serialize_executable.deserialize_and_load(
                code, inputs, outputs, self._devices[0].client, self._devices
            )
        except FileNotFoundError:
            pass
        except Exception as error:
            log.warning("Compiling %s again, as %s cannot be loaded: %s", name, file, error)
        compiled = compile()
        try:
            write_to_cache(file, pickle.dumps(serialize_executable.serialize(compiled)))
        except Exception as error:
            log.warning("%s could not be kept in %s: %s", name, self._folder, error)
        return compiled


@functools.cache
def _source_digest() -> str:
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for part in ("core", "ops", "models", "runtime"):
        for file in sorted((package / part).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()
