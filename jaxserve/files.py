"""What loading a model, loading a tokenizer and the caches on disk have in common."""

import os
import re
import tempfile
from pathlib import Path

from jaxserve.settings_files import read_json as read_json

_URL = re.compile(r"[a-z][a-z0-9+]+:/", re.IGNORECASE)

# Patterns for all that transformers may build a tokenizer from.
TOKENIZER_FILES = (
    "tokenizer*",
    "vocab.*",
    "merges.txt",
    "tekken.json",
    "added_tokens.json",
    "special_tokens_map.json",
    "chat_template.*",
    "additional_chat_templates/*",
)


def local_path(field: str, given: str | os.PathLike[str]) -> Path:
    """Refuses a URL, which `Path` would take for a folder named `gs:`."""
    if _URL.match(os.fspath(given)):
        raise ValueError(
            f"{field}={os.fspath(given)!r} is a URL; give a local path, and copy or mount the files"
        )
    return Path(given).expanduser()


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxserve"


def write_to_cache(file: Path, content: bytes) -> None:
    """Atomic, since the ranks of a trainer start together. Private, since some of it is code."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch) / file.name
        draft.write_bytes(content)
        draft.replace(file)
