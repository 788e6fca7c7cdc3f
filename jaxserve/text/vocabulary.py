"""Read a checkpoint's tokenizer exactly as transformers does, without paying for it at every start.

transformers does not simply open tokenizer.json: it rebuilds the pipeline from the tokenizer's
class, which can change the ids, and it imports torch on the way. That takes seconds. So what it
builds is kept on disk, under a hash of everything that it was built from.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import subprocess
import sys
from dataclasses import asdict, dataclass
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from jaxserve.disk_cache import DiskCache
from jaxserve.models.weights import hub
from jaxserve.settings_files import read_json
from jaxserve.text.pretrained import load_tokenizer, tokenizer_files

_FORMAT = 1


@dataclass
class Vocabulary:
    """All that the engine uses of a transformers tokenizer, besides its `tokenizers` pipeline."""

    special_tokens: dict[str, Any]  # such as {"eos_token": "</s>"}; chat templates read these
    chat_templates: dict[str, str]  # by name; the usual one is "default"
    split_special_tokens: bool


def load_transformers_tokenizer(source: str, revision: str | None, snapshot: Path | None) -> Any:
    return load_tokenizer(source, revision, snapshot or _folder(source, revision))


def load_vocabulary(
    source: str, revision: str | None, in_subprocess: bool = False, snapshot: str | None = None
) -> tuple[Tokenizer, Vocabulary]:
    """With `in_subprocess`, a build runs in another process, and leaves the GIL to others.

    `snapshot` is the folder of a hub model whose files have been fetched already.
    """
    folder = Path(snapshot) if snapshot else _folder(source, revision)
    files = tokenizer_files(folder)
    if not any(path.name.startswith(("tokenizer.", "vocab.", "tekken.")) for path in files):
        raise ValueError(
            f"tokenizer: {source} has no tokenizer files; name a folder that has them with "
            "tokenizer=, or pass skip_tokenizer_init=True and send token ids"
        )
    cache = DiskCache("tokenizers")
    entry = f"{_fingerprint(source, folder, files)}.jsonl"
    saved = cache.read(entry)
    if saved is None and in_subprocess and cache.is_on and "transformers" not in sys.modules:
        _fill_cache_in_subprocess(source, revision, snapshot)
        saved = cache.read(entry)
    if saved is not None:
        header, pipeline = saved.decode().split("\n", 1)
        return Tokenizer.from_str(pipeline), Vocabulary(**json.loads(header))
    pipeline, vocabulary = _build(source, revision, folder)
    cache.write(entry, f"{json.dumps(asdict(vocabulary))}\n{pipeline}".encode())
    return Tokenizer.from_str(pipeline), vocabulary


def _fill_cache_in_subprocess(source: str, revision: str | None, snapshot: str | None) -> None:
    """Runs a command that builds and saves. If it fails, the caller builds, and meets the error."""
    code = (
        f"import sys; sys.path[:] = {list(map(str, sys.path))!r}; from {__name__} import "
        f"load_vocabulary; load_vocabulary({source!r}, {revision!r}, False, {snapshot!r})"
    )
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        subprocess.run([sys.executable, "-c", code], input=b"", capture_output=True, timeout=120)


def _folder(source: str, revision: str | None) -> Path:
    if Path(source).is_dir():
        return Path(source)
    return hub.download_tokenizer(source, revision)


def _build(source: str, revision: str | None, folder: Path) -> tuple[str, Vocabulary]:
    try:
        tokenizer = load_tokenizer(source, revision, folder)
        pipeline = tokenizer.backend_tokenizer.to_str()
    except Exception as error:
        raise ValueError(f"tokenizer: cannot load the one in {source}: {error}") from error
    # A vision model keeps the template that knows about images in its processor's file.
    templates = read_json(folder / "chat_template.json").get("chat_template")
    templates = templates or tokenizer.chat_template or {}
    return pipeline, Vocabulary(
        special_tokens=dict(tokenizer.special_tokens_map),
        chat_templates={"default": templates} if isinstance(templates, str) else dict(templates),
        split_special_tokens=bool(tokenizer.split_special_tokens),
    )


def _fingerprint(source: str, folder: Path, files: list[Path]) -> str:
    config = read_json(folder / "config.json")
    # transformers picks the class by these, and for a few models by their hub name.
    choice = [config.get(key) for key in ("model_type", "model_name", "tokenizer_class")]
    name = None if Path(source).is_dir() else source
    digest = hashlib.sha256(
        repr((_FORMAT, version("transformers"), version("tokenizers"), name, choice)).encode()
    )
    for path in files:
        digest.update(path.name.encode() + hashlib.sha256(path.read_bytes()).digest())
    return digest.hexdigest()[:32]
