"""Compiled programs on disk.

JAX's own cache is a setting of the whole process, which belongs to the caller. It is also keyed by
the lowered program, and lowering our GPU kernels takes longer than a warm start may. So executables
are kept under a digest of all that went into them, and are found without tracing anything.
"""

from __future__ import annotations

import contextlib
import functools
import hashlib
import logging
import os
import pickle
import platform
from collections.abc import Callable, Sequence
from pathlib import Path

import flax
import jax
import jaxlib
import numpy as np
from jax.experimental import serialize_executable

from jaxserve.disk_cache import DiskCache
from jaxserve.runtime.devices.cuda import driver_version

log = logging.getLogger("jaxserve")

_JAX_OPTIONS = (
    "jax_debug_infs",
    "jax_debug_nans",
    "jax_default_matmul_precision",
    "jax_default_prng_impl",
    "jax_enable_x64",
    "jax_exec_time_optimization_effort",
    "jax_memory_fitting_effort",
    "jax_memory_fitting_level",
    "jax_optimization_level",
    "jax_random_seed_offset",
    "jax_threefry_partitionable",
    "jax_use_shardy_partitioner",
)
# The import contracts put these folders above `runtime`, so no traced code can depend on them.
_NEVER_TRACED = {"bench", "cli", "engine", "integrations", "server", "__pycache__"}


def executable_cache(devices: Sequence[jax.Device], *ingredients: object) -> ExecutableCache | None:
    """The `repr` of `ingredients` must cover all that the programs depend on besides code."""
    disk = DiskCache("executables")
    is_off = (
        not disk.is_on
        or not jax.config.values["jax_enable_compilation_cache"]
        or os.environ.get("VLLM_DISABLE_COMPILE_CACHE") == "1"
    )
    # A CPU lowers quickly, so a cache that the caller has given JAX does the job there.
    left_to_jax = devices[0].platform == "cpu" and jax.config.values["jax_compilation_cache_dir"]
    return None if is_off or left_to_jax else ExecutableCache(disk, devices, ingredients)


class ExecutableCache:
    def __init__(self, disk: DiskCache, devices: Sequence[jax.Device], ingredients: object) -> None:
        self._disk = disk
        self._devices = devices
        setting = (
            ingredients,
            [(device.id, device.device_kind, device.client.platform_version) for device in devices],
            driver_version() if devices[0].platform == "gpu" else _cpu_features(),
            [library.__version__ for library in (jax, jaxlib, flax, np)],
            _source_digest(),
            os.environ.get("XLA_FLAGS"),
            jax.config.values.get("jax_disable_most_optimizations"),
        )
        self._setting = repr(setting)

    def get(self, name: str, compile: Callable[[], jax.stages.Compiled]) -> jax.stages.Compiled:
        entry = self._entry(name)
        content = self._disk.read(entry)
        if content is not None:
            try:
                code, inputs, outputs = pickle.loads(content)
                return serialize_executable.deserialize_and_load(
                    code, inputs, outputs, self._devices[0].client, self._devices
                )
            except Exception as error:
                log.warning("Compiling %s again, as its cached copy did not load: %s", name, error)
        compiled = compile()
        try:
            self._disk.write(entry, pickle.dumps(serialize_executable.serialize(compiled)))
        except Exception as error:
            log.warning("%s could not be cached: %s", name, error)
        return compiled

    def _entry(self, name: str) -> str:
        # Read at each call: a CPU compiles at first use, under the options of that moment.
        # `jax.config.values` is not safe while another thread's import defines an option.
        options = [getattr(jax.config, option, None) for option in _JAX_OPTIONS]
        digest = hashlib.sha256(f"{self._setting}{options}".encode()).hexdigest()
        return f"{name}-{digest[:32]}"


def source_files() -> list[Path]:
    """Every file of the package that traced code may depend on."""
    files = []
    # In a checkout, `models` and `ops` are links.
    for folder, children, names in os.walk(Path(__file__).parents[1], followlinks=True):
        children[:] = set(children) - _NEVER_TRACED
        files += [Path(folder, name) for name in names if name.endswith(".py")]
    return sorted(files)


@functools.cache
def _source_digest() -> str:
    digest = hashlib.sha256()
    for file in source_files():
        digest.update(hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def _cpu_features() -> str:
    """XLA uses every instruction that this CPU has, and hosts may share a home folder."""
    with contextlib.suppress(OSError), open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.startswith(("flags", "Features")):
                return line
    return f"{platform.machine()} {platform.node()}"
