"""What is slow to build, kept between processes under ~/.cache/jaxserve."""

from __future__ import annotations

import contextlib
import functools
import logging
import math
import os
import secrets
import zlib
from collections.abc import Iterator
from pathlib import Path

log = logging.getLogger("jaxserve")

_SIZE_VARIABLE = "JAXSERVE_CACHE_GIB"
_DEFAULT_GIB = 4
# Pruning lists the whole folder, so it frees this share of the limit for the writes that follow.
_HEADROOM = 0.1


class DiskCache:
    """A folder of checksummed entries, of bounded size, that only this user can have written.

    Some entries are code, so nobody else may write them. A failed read or write raises nothing.
    """

    def __init__(self, kind: str) -> None:
        home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
        self.folder = Path(home).absolute() / "jaxserve" / kind
        self._limit = _size_limit()
        self._room = 0.0  # bytes that may be written before the next pruning

    @property
    def is_on(self) -> bool:
        return self._limit > 0

    def read(self, name: str) -> bytes | None:
        """None for an entry that is missing, damaged, or open to other users."""
        if not self.is_on:
            return None
        try:
            with self._opened() as folder, open(name, "rb", opener=_opener(folder)) as file:
                if not _is_private(file.fileno(), forbidden=0o022):
                    return None
                header = file.readline()
                content = file.read()
                with contextlib.suppress(OSError):  # The disk may be read-only.
                    os.utime(file.fileno())  # Pruning goes by this time.
        except OSError:
            return None
        return content if header == _header(name, content) else None

    def write(self, name: str, content: bytes) -> None:
        """Atomic, since the ranks of a trainer start together."""
        if not self.is_on or len(content) > self._limit:
            return
        draft = f"{secrets.token_hex(8)}.draft"
        try:
            self.folder.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with self._opened() as folder:
                with open(draft, "xb", opener=_opener(folder)) as file:
                    file.write(_header(name, content))
                    file.write(content)
                os.replace(draft, name, src_dir_fd=folder, dst_dir_fd=folder)
                self._room -= len(content)
                if self._room < 0:
                    self._room = self._limit * _HEADROOM
                    _prune(folder, self._limit - self._room)
        except OSError as error:
            _warn_once(f"Nothing is cached in {self.folder}: {error.strerror or error}")

    @contextlib.contextmanager
    def _opened(self) -> Iterator[int]:
        """The folder's descriptor. Whoever can write a parent cannot swap what it refers to."""
        folder = os.open(self.folder, os.O_RDONLY | os.O_DIRECTORY)
        try:
            if not _is_private(folder, forbidden=0o077):
                raise PermissionError("it must be yours, with mode 700; delete it to start afresh")
            yield folder
        finally:
            os.close(folder)


def _size_limit() -> float:
    given = os.environ.get(_SIZE_VARIABLE) or _DEFAULT_GIB
    try:
        gib = float(given)
    except ValueError:
        gib = math.nan
    if not 0 <= gib < math.inf:
        raise ValueError(f"{_SIZE_VARIABLE} must be a number of GiB, or 0 for none; got {given!r}")
    return gib * 2**30


def _opener(folder: int) -> functools.partial[int]:
    return functools.partial(os.open, mode=0o600, dir_fd=folder)


def _is_private(descriptor: int, forbidden: int) -> bool:
    status = os.fstat(descriptor)
    return status.st_uid == os.geteuid() and not status.st_mode & forbidden


def _header(name: str, content: bytes) -> bytes:
    return f"{name} {zlib.crc32(content):08x}\n".encode()


def _prune(folder: int, size: float) -> None:
    """Deletes the entries that were used longest ago, until the rest fit in `size` bytes."""
    entries = []
    for name in os.listdir(folder):
        with contextlib.suppress(FileNotFoundError):  # Another process has renamed or pruned it.
            status = os.stat(name, dir_fd=folder, follow_symlinks=False)
            entries.append((status.st_mtime_ns, status.st_size, name))
    total = 0
    for _, entry_size, name in sorted(entries, reverse=True):
        total += entry_size
        if total > size:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(name, dir_fd=folder)


@functools.cache
def _warn_once(message: str) -> None:
    log.warning(message)
