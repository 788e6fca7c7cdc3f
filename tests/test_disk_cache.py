"""The cache on disk is private, correctly keyed and bounded, and can be turned off."""

import os
from pathlib import Path
from types import SimpleNamespace

import jax
import pytest

import jaxserve
from jaxserve.disk_cache import DiskCache
from jaxserve.runtime import compile_cache
from jaxserve.runtime.devices.mesh import jax_option


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.delenv("JAXSERVE_CACHE_GIB", raising=False)
    return tmp_path


@pytest.fixture
def cache():
    cache = DiskCache("kind")
    cache.write("entry", b"content")
    assert cache.read("entry") == b"content"
    return cache


def test_nobody_else_can_open_it_whatever_the_umask(home):
    before = os.umask(0)
    try:
        DiskCache("kind").write("entry", b"content")
    finally:
        os.umask(before)
    assert [path.stat().st_mode & 0o077 for path in home.rglob("*")] == [0, 0, 0]


def test_what_another_user_could_have_written_is_not_read(cache, monkeypatch, caplog):
    (cache.folder / "entry").chmod(0o660)
    assert cache.read("entry") is None
    cache.write("entry", b"content")
    with monkeypatch.context() as patch:
        patch.setattr(os, "geteuid", lambda: cache.folder.stat().st_uid + 1)
        assert cache.read("entry") is None
    cache.folder.chmod(0o770)
    assert cache.read("entry") is None
    cache.write("other", b"content")
    assert os.listdir(cache.folder) == ["entry"] and "mode 700" in caplog.text


def test_a_damaged_or_renamed_entry_is_a_miss_and_is_replaced(cache):
    file = cache.folder / "entry"
    whole = file.read_bytes()
    for damaged in (b"", whole[:-1], whole[:-1] + b"u"):
        file.write_bytes(damaged)
        assert cache.read("entry") is None
        cache.write("entry", b"content")
        assert cache.read("entry") == b"content"
    file.rename(cache.folder / "other")
    assert cache.read("other") is None


def test_the_entries_used_longest_ago_make_room(monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_GIB", str(10_000 / 2**30))
    cache = DiskCache("kind")
    for index in range(40):
        cache.write(str(index), bytes(500))
        os.utime(cache.folder / str(index), (index, index))
        assert cache.read("0")
        assert sum(file.stat().st_size for file in cache.folder.iterdir()) <= 10_000
    assert cache.read("39") and not cache.read("1")


def test_a_size_of_zero_turns_it_off_and_a_bad_size_is_named(cache, monkeypatch):
    monkeypatch.setenv("JAXSERVE_CACHE_GIB", "0")
    off = DiskCache("kind")
    off.write("other", b"content")
    assert off.read("entry") is None and os.listdir(cache.folder) == ["entry"]
    for size in ("4G", "-1", "nan"):
        monkeypatch.setenv("JAXSERVE_CACHE_GIB", size)
        with pytest.raises(ValueError, match="JAXSERVE_CACHE_GIB"):
            DiskCache("kind")


def option(name, value):
    return jax_option(name, value, unset=jax.config.values[name])


def test_each_switch_turns_the_executables_off(monkeypatch):
    def is_on():
        return compile_cache.executable_cache(jax.devices("cpu")[:1]) is not None

    with option("jax_compilation_cache_dir", "/the/callers"):
        assert not is_on()
    with option("jax_compilation_cache_dir", None):
        assert is_on()
        with option("jax_enable_compilation_cache", False):
            assert not is_on()
        for name, value in (("JAXSERVE_CACHE_GIB", "0"), ("VLLM_DISABLE_COMPILE_CACHE", "1")):
            with monkeypatch.context() as patch:
                patch.setenv(name, value)
                assert not is_on()


def test_the_key_changes_with_all_that_a_program_depends_on(monkeypatch):
    def key(shape=1):
        disk = DiskCache("kind")
        return compile_cache.ExecutableCache(disk, jax.devices("cpu")[:1], shape)._entry("program")

    keys = [key(), key(shape=2)]
    assert key() == keys[0]
    with jax.default_matmul_precision("bfloat16"):
        keys.append(key())
    for name in ("_source_digest", "_cpu_features"):
        monkeypatch.setattr(compile_cache, name, lambda: "another")
        keys.append(key())
    monkeypatch.setenv("XLA_FLAGS", "--another")
    keys.append(key())
    assert len(set(keys)) == len(keys)


def test_the_key_of_a_gpu_has_the_drivers_version(monkeypatch):
    client = SimpleNamespace(platform_version="cuda")
    card = SimpleNamespace(id=0, device_kind="card", platform="gpu", client=client)

    def key(version):
        monkeypatch.setattr(compile_cache, "driver_version", lambda: version)
        return compile_cache.ExecutableCache(DiskCache("kind"), [card], 1)._entry("program")

    assert key("580.1") == key("580.1") != key("580.2")


def test_the_key_covers_every_source_file_that_the_runtime_may_import():
    package = Path(jaxserve.__file__).parent
    covered = set(compile_cache.source_files())
    assert covered >= set(package.glob("*.py"))
    for folder in ("runtime", "vision", "text", "models", "core", "ops"):
        assert covered >= set((package / folder).rglob("*.py"))
