"""Checkpoints in orbax's format.

    jaxserve.json    {"format": 1, "weights": "weights-3", "checksums": {name: CRC-32}}
    weights-3/       an orbax pytree: one flat dict from Hugging Face's names to its tensors
    config.json, the tokenizer's files, and the other settings, as in a Hugging Face folder

Format 2 is written only if some tensors are in FP8. Each such NAME has its scales in NAME_scale,
and the outputs and inputs of one scale under "blocks" in jaxserve.json.

A save writes a new `weights-N` and then replaces `jaxserve.json`, which is atomic.
"""

import contextlib
import json
import logging
import math
import os
import re
import shutil
import zlib
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxserve.models.weights.scaled import Scaled, paired
from jaxserve.settings_files import dict_of, integer, list_of, optional, read_json, string

FORMATS = (1, 2)
MANIFEST = "jaxserve.json"
_WEIGHTS = re.compile(r"weights-(\d+)")
_EARLIER = re.compile(rf"{_WEIGHTS.pattern}(\.orbax-checkpoint-tmp.*)?")  # whole, or cut short
_BYTES_AT_ONCE = 2**30
_SCALES = "_scale"
_FIELDS = {
    "weights": optional(string),
    "checksums": dict_of(integer()),
    "blocks": dict_of(list_of(integer(1))),
}


def is_orbax(folder: Path) -> bool:
    return (folder / MANIFEST).is_file()


def check_target(folder: Path, config: bytes) -> None:
    """Refuses a folder that holds anything but an earlier save of the same model."""
    if is_orbax(folder):
        is_saved = _read_manifest(folder).get("weights") is not None
        if is_saved and read_json(folder / "config.json") != json.loads(config):
            raise ValueError(f"{folder} holds a model with another config.json; use a new folder")
    elif folder.exists() and not _is_empty(folder):
        raise ValueError(f"{folder} exists and is not a jaxserve checkpoint; use a new folder")


def _is_empty(folder: Path) -> bool:
    """A first save that was cut short may have left a draft of the manifest."""
    return folder.is_dir() and all(file == _draft(folder / MANIFEST) for file in folder.iterdir())


def save(folder: Path, files: Mapping[str, bytes], tensors: Mapping[str, Any]) -> None:
    """`files` are the settings, config.json among them, by their names."""
    check_target(folder, files["config.json"])
    if not is_orbax(folder):
        folder.mkdir(parents=True, exist_ok=True)
        _write_manifest(folder, None, {}, {})  # marks the folder as ours, if the save is cut short
    earlier = _earlier_saves(folder)
    name = f"weights-{max(earlier.values(), default=0) + 1}"
    arrays = dict(tensors)
    blocks = {}
    for key, tensor in tensors.items():
        if isinstance(tensor, Scaled):
            arrays[key] = tensor.values
            arrays[key + _SCALES] = tensor.scales
            blocks[key] = tensor.block
    with _checkpointer() as checkpointer:
        checkpointer.save((folder / name).absolute(), arrays)
    for file, content in files.items():
        _replace(folder / file, content)
    checksums = {key: _checksum(tensor) for key, tensor in arrays.items()}
    _write_manifest(folder, name, checksums, blocks)
    for path in earlier:
        shutil.rmtree(path, ignore_errors=True)


def _earlier_saves(folder: Path) -> dict[Path, int]:
    """Each `weights-N` with its N."""
    saves = {}
    for path in folder.iterdir():
        match = _EARLIER.fullmatch(path.name)
        if match:
            saves[path] = int(match[1])
    return saves


def weights_folder(folder: Path) -> Path:
    name = _read_manifest(folder).get("weights")
    if name is None:
        raise ValueError(f"the first save to {folder} was interrupted; save it again")
    return (folder / name).absolute()


def tensors(folder: Path) -> Iterator[tuple[str, np.ndarray | Scaled]]:
    """Each stored tensor with its name."""
    blocks = _read_manifest(folder).get("blocks")
    if not blocks:
        return _arrays(folder)
    return paired(_arrays(folder), blocks.get)


def _arrays(folder: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each one once it has matched its checksum."""
    path = weights_folder(folder)
    checksums = _read_manifest(folder).get("checksums")
    if checksums is None:  # The format does not require them.
        yield from _restore(path)
        return
    for name, tensor in _restore(path):
        if checksums.pop(name, None) != _checksum(tensor):
            raise _damaged(path, f"tensor {name!r} does not match its checksum in {MANIFEST}")
        yield name, tensor
    if checksums:
        raise _damaged(path, f"it lacks tensor {min(checksums)!r}")


def _checksum(tensor: np.ndarray) -> int:
    """The CRC-32 of the dtype, the shape and the bytes."""
    layout = zlib.crc32(f"{tensor.dtype.name}{list(tensor.shape)}".encode())
    return zlib.crc32(tensor.ravel().view(np.uint8).data, layout)


def _damaged(path: Path, reason: object) -> ValueError:
    return ValueError(f"{path} is damaged ({reason}); copy or save it again")


def _restore(path: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Holds about a gigabyte of tensors in memory at a time."""
    try:
        with _checkpointer() as checkpointer:
            import orbax.checkpoint as ocp

            for batch in _batches(checkpointer.metadata(path).item_metadata.tree):
                as_numpy = dict.fromkeys(batch, ocp.RestoreArgs(restore_type=np.ndarray))
                wanted = ocp.args.PyTreeRestore(batch, as_numpy, partial_restore=True)
                yield from checkpointer.restore(path, wanted).items()
    except Exception as error:  # orbax raises a bare Exception for a damaged array
        raise _damaged(path, error) from error


def _batches(stored: Mapping[str, Any]) -> Iterator[dict[str, jax.ShapeDtypeStruct]]:
    batch = {}
    size = 0
    for name, array in stored.items():
        batch[name] = jax.ShapeDtypeStruct(array.shape, array.dtype)
        size += math.prod(array.shape) * array.dtype.itemsize
        if size >= _BYTES_AT_ONCE:
            yield batch
            batch = {}
            size = 0
    if batch:
        yield batch


@contextlib.contextmanager
def _checkpointer() -> Iterator[Any]:
    with _root_logger_kept():
        import orbax.checkpoint as ocp

        # This process alone: by default orbax would wait for every process of a distributed JAX.
        me = jax.process_index()
        alone = ocp.options.MultiprocessingOptions(primary_host=me, active_processes={me})
        handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
        with ocp.Checkpointer(handler, multiprocessing_options=alone) as checkpointer:
            yield checkpointer


@contextlib.contextmanager
def _root_logger_kept() -> Iterator[None]:
    """Orbax configures a root logger that has no handler, which voids a later `basicConfig`."""
    placeholder = logging.StreamHandler()
    placeholder.setLevel(logging.WARNING)
    try:
        if not logging.root.handlers:
            logging.root.addHandler(placeholder)
        yield
    finally:
        logging.root.removeHandler(placeholder)


def _read_manifest(folder: Path) -> dict[str, Any]:
    """Its "weights" is None until a save has been completed."""
    file = folder / MANIFEST
    # The number comes first, since another format's fields may have other types.
    version = read_json(file, {"format": integer()}).get("format")
    if version is None:
        raise _damaged(file, "it has no format")
    if version not in FORMATS:
        raise ValueError(
            f"{folder} is in format {version}, but this jaxserve reads formats {FORMATS}; "
            "upgrade jaxserve"
        )
    manifest = read_json(file, _FIELDS)
    if any(len(block) != 2 for block in manifest.get("blocks", {}).values()):
        raise _damaged(file, "a block must be two sizes")
    name = manifest.get("weights")
    if name is not None and not _WEIGHTS.fullmatch(name):
        raise ValueError(f"{file}: weights must name a weights-N folder; got {name!r}")
    return manifest


def _write_manifest(
    folder: Path, weights: str | None, checksums: Mapping[str, int], blocks: Mapping[str, Any]
) -> None:
    manifest = {"format": 1, "weights": weights, "checksums": checksums}
    if blocks:
        manifest |= {"format": 2, "blocks": blocks}
    _replace(folder / MANIFEST, json.dumps(manifest, indent=2).encode())


def _draft(file: Path) -> Path:
    return file.with_name(f".{file.name}.draft")


def _replace(file: Path, content: bytes) -> None:
    file.parent.mkdir(exist_ok=True)
    with _draft(file).open("wb") as draft:
        draft.write(content)
        draft.flush()
        os.fsync(draft.fileno())
    _draft(file).replace(file)
