"""Paths that a user gives, and the names of a tokenizer's files."""

import os
import re
from pathlib import Path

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
