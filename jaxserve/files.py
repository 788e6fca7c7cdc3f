"""What loading a model, loading a tokenizer and the caches on disk have in common."""

import json
import os
import tempfile
from pathlib import Path
from typing import Any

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


def read_json(file: Path) -> dict[str, Any]:
    """A checkpoint's JSON file, or nothing if it has none of that name."""
    if not file.is_file():
        return {}
    try:
        content = json.loads(file.read_bytes())
    except ValueError as error:
        raise ValueError(f"{file} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{file} must hold a JSON object")
    return content


def cache_home() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "jaxserve"


def write_to_cache(file: Path, content: bytes) -> None:
    """Atomic, since the ranks of a trainer start together. Private, since some of it is code."""
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        draft = Path(scratch) / file.name
        draft.write_bytes(content)
        draft.replace(file)
