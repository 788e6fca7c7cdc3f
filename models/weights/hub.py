"""Fetches a checkpoint's files from the Hugging Face hub, or finds them in its cache."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from jaxserve.files import TOKENIZER_FILES
from jaxserve.progress import ProgressBar

log = logging.getLogger("jaxserve")


@dataclass(frozen=True)
class Access:
    """Where files are kept, and who asks for them. None leaves it to the hub's own settings."""

    cache_dir: str | None = None
    token: str | None = field(default=None, repr=False)


DEFAULT_ACCESS = Access()


class _NoBar(ProgressBar):
    """For small files, which the hub would draw bars for even when it has them all."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


def download(
    name: str,
    revision: str | None,
    patterns: Sequence[str],
    *,
    quiet: bool,
    field: str = "model",
    access: Access = DEFAULT_ACCESS,
) -> Path:
    """The snapshot's folder. Offline it may lack files, so check for those that are needed."""
    from huggingface_hub import snapshot_download

    try:
        folder = snapshot_download(
            name,
            revision=_commit(name, revision, access),
            cache_dir=access.cache_dir,
            token=access.token,
            allow_patterns=list(patterns),
            ignore_patterns="*/*.json",  # Not "*/*", since named chat templates lie in a folder.
            tqdm_class=_NoBar if quiet else None,
        )
    except (OSError, ValueError) as error:
        folder = getattr(error, "snapshot_path", "")
        if not folder:
            at = f" at revision={revision!r}" if revision else ""
            raise ValueError(
                f"{field}={name!r} is not a folder, and could not be fetched from the Hugging Face "
                f"hub{at}. Check the name, the network and, for a gated model, HF_TOKEN.\n{error}"
            ) from error
        log.warning("Going on with the files that are cached. %s", error)
    return Path(folder)


def download_tokenizer(name: str, revision: str | None, access: Access = DEFAULT_ACCESS) -> Path:
    """With config.json, by which transformers may choose the tokenizer's class."""
    patterns = [*TOKENIZER_FILES, "config.json"]
    return download(name, revision, patterns, quiet=True, field="tokenizer", access=access)


def _commit(name: str, revision: str | None, access: Access) -> str | None:
    """The commit that config.json is served from, which is the one that transformers reads.

    A mirror's API can name another commit for the same branch, and have none of its files.
    """
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        file = hf_hub_download(
            name,
            "config.json",
            revision=revision,
            cache_dir=access.cache_dir,
            token=access.token,
            tqdm_class=_NoBar,
        )
    except EntryNotFoundError:  # An adapter has none, and a tokenizer need not.
        return revision
    return Path(file).parent.name
