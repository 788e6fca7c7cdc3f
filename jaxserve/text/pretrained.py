"""Has transformers build a checkpoint's tokenizer, from files as people save them."""

from __future__ import annotations

import codecs
import json
import tempfile
from pathlib import Path
from typing import Any

from jaxserve.files import TOKENIZER_FILES
from jaxserve.settings_files import (
    Fields,
    dict_of,
    flag,
    list_of,
    one_or_list_of,
    optional,
    read_json,
    section,
    string,
)


def _token(field: str, value: Any) -> Any:
    """Its text, or an object that has the text as `content`."""
    return (section({"content": string}) if isinstance(value, dict) else string)(field, value)


def _template(field: str, value: Any) -> Any:
    """Its source, or several by name."""
    if isinstance(value, list):
        return list_of(section({"name": string, "template": string}))(field, value)
    return optional(dict_of(string) if isinstance(value, dict) else string)(field, value)


_SPECIAL_TOKENS: Fields = {
    **{f"{role}_token": optional(_token) for role in ("bos", "eos", "unk", "pad", "sep")},
    "additional_special_tokens": optional(one_or_list_of(_token)),
}
_FLAGS = ("add_bos_token", "add_eos_token", "add_prefix_space", "legacy", "split_special_tokens")
_FIELDS: dict[str, Fields] = {
    "tokenizer_config.json": {
        **_SPECIAL_TOKENS,
        **dict.fromkeys(_FLAGS, optional(flag)),
        "tokenizer_class": optional(string),
        "chat_template": _template,
        "added_tokens_decoder": section({}),
    },
    "special_tokens_map.json": _SPECIAL_TOKENS,
    "chat_template.json": {"chat_template": _template},
}


def tokenizer_files(folder: Path) -> list[Path]:
    return sorted(path for name in TOKENIZER_FILES for path in folder.glob(name) if path.is_file())


def load_tokenizer(source: str, revision: str | None, folder: Path) -> Any:
    """`folder` holds the files of `source`, whose name may decide the tokenizer's class."""
    for name, fields in _FIELDS.items():
        read_json(folder / name, fields)  # transformers would take "false" for true
    try:
        return _from_pretrained(source, revision, _hub_cache(source, folder))
    except Exception:
        # transformers takes neither a byte order mark, nor a whole float in config.json.
        with tempfile.TemporaryDirectory() as copy:
            _write_plain_copy(folder, Path(copy))
            return _from_pretrained(copy, None, None)


def _hub_cache(source: str, folder: Path) -> Path | None:
    """The hub keeps a snapshot in <cache>/<repository>/snapshots/<commit>."""
    is_snapshot = folder.parent.name == "snapshots" and not Path(source).is_dir()
    return folder.parents[2] if is_snapshot else None


def _from_pretrained(source: str, revision: str | None, cache: Path | None) -> Any:
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(
        source,
        revision=revision,
        cache_dir=cache,
        trust_remote_code=False,
        local_files_only=True,
        # With mistral_common installed, a tekken.json would give a class that has no pipeline.
        mistral_format=False,
    )


def _write_plain_copy(folder: Path, target: Path) -> None:
    for file in tokenizer_files(folder):
        if file.suffix == ".json":
            content = json.dumps(read_json(file)).encode()
        else:
            content = file.read_bytes().removeprefix(codecs.BOM_UTF8)
        copy = target / file.relative_to(folder)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(content)
    # Only names in config.json bear on the tokenizer.
    config = read_json(folder / "config.json")
    names = {key: value for key, value in config.items() if isinstance(value, str)}
    if names:
        (target / "config.json").write_text(json.dumps(names))
