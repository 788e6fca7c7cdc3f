"""A Hugging Face checkpoint, on the hub or in a folder."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes  # noqa: F401  (teaches NumPy the bfloat16 that safetensors asks it for)
import numpy as np
from safetensors import SafetensorError, safe_open
from tqdm.auto import tqdm

from jaxserve.files import TOKENIZER_FILES, read_json
from jaxserve.models.families import read_config
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights import orbax_format

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_SMALL_FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model"]
_MODEL_SETTINGS = ("config.json", "generation_config.json", "*processor_config.json")
_SAMPLING_NAMES = {
    "temperature": "temperature",
    "top_p": "top_p",
    "top_k": "top_k",
    "min_p": "min_p",
    "repetition_penalty": "repetition_penalty",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
}


class _NoBar(tqdm):
    """For the small files, which the hub would draw bars for even when it has them all."""

    def __init__(self, *args: Any, **options: Any) -> None:
        options["disable"] = True
        super().__init__(*args, **options)


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    sampling_defaults: dict[str, Any]  # under the names that `SamplingParams` uses
    hub_name: str | None = None

    @classmethod
    def open(cls, model: str | Path, revision: str | None = None) -> "Checkpoint":
        """Find a model and read its settings. The weights are not fetched until they are read."""
        folder = Path(model).expanduser()
        hub_name = None
        if not folder.is_dir():
            if isinstance(model, Path) or folder.exists() or model.startswith(("/", ".", "~")):
                raise ValueError(f"model={str(model)!r} is not a folder; give a folder or hub name")
            folder = _download(model, revision, _SMALL_FILES)
            hub_name = model
        elif revision is not None:
            raise ValueError(f"revision={revision!r} needs a hub name, but {folder} is a folder")
        if not (folder / "config.json").is_file():
            raise ValueError(f"model={str(model)!r} has no config.json, so it is not a checkpoint")

        generation = read_json(folder / "generation_config.json")
        config = read_config(read_json(folder / "config.json"), generation)
        return cls(folder, config, _sampling_defaults(generation), hub_name)

    def tensors(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each stored tensor with its name, read from disk only when its turn comes."""
        if orbax_format.is_orbax(self.folder):
            yield from orbax_format.tensors(self.folder)
            return
        files = self._weight_files()
        size = sum(file.stat().st_size for file in files)
        with tqdm(desc="Loading weights", total=size, unit="B", unit_scale=True, delay=1) as bar:
            for file in files:
                for name, tensor in read_tensors(file):
                    yield name, tensor
                    bar.update(tensor.nbytes)

    def settings(self, tokenizer: str | None = None) -> dict[str, bytes]:
        """The files that go with the weights, by name. The tokenizer's may come from elsewhere."""
        model_files = _read_files(self.folder, _MODEL_SETTINGS)
        tokenizer_files = _read_files(self._tokenizer_folder(tokenizer), TOKENIZER_FILES)
        return model_files | tokenizer_files

    def _tokenizer_folder(self, tokenizer: str | None) -> Path:
        if tokenizer is None or tokenizer == self.hub_name:
            return self.folder
        folder = Path(tokenizer).expanduser()
        return folder if folder.is_dir() else _download(tokenizer, None, _SMALL_FILES)

    def _weight_files(self) -> list[Path]:
        names = [_WEIGHTS]
        if not (self.folder / _WEIGHTS).is_file():
            index = read_json(self.folder / _INDEX)
            if index:
                names = sorted(set(index.get("weight_map", {}).values()))
        files = [self.folder / name for name in names]
        if self.hub_name and not all(file.is_file() for file in files):
            # A snapshot's folder is named after its commit, so the weights match the config.
            _download(self.hub_name, self.folder.name, names)
        for file in files:
            if not file.is_file():
                raise ValueError(
                    f"{self.hub_name or self.folder} has no {file.name}; "
                    "weights are read from safetensors files only"
                )
        return files


def read_tensors(file: Path) -> Iterator[tuple[str, np.ndarray]]:
    try:
        with safe_open(file, framework="numpy") as stored:
            for name in stored.keys():  # noqa: SIM118  (not a dict)
                dtype = stored.get_slice(name).get_dtype()
                # NumPy has no name for these, so safetensors could not hand them over.
                if dtype.startswith(("F4", "F6_", "F8")):
                    raise ValueError(f"tensor {name!r} is {dtype}; quantization is not supported")
                yield name, stored.get_tensor(name)
    except SafetensorError as error:
        raise ValueError(f"{file} is damaged ({error}); download or save it again") from None


def _read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    contents = {}
    for pattern in patterns:
        for file in folder.glob(pattern):
            if file.is_file():
                contents[file.relative_to(folder).as_posix()] = file.read_bytes()
    return contents


def _download(name: str, revision: str | None, patterns: list[str]) -> Path:
    from huggingface_hub import snapshot_download

    try:
        return Path(
            snapshot_download(
                name,
                revision=revision,
                allow_patterns=patterns,
                ignore_patterns="*/*.json",  # Named chat templates do lie in a folder.
                tqdm_class=_NoBar if patterns is _SMALL_FILES else None,
            )
        )
    except (OSError, ValueError) as error:
        at = f" at revision={revision!r}" if revision else ""
        raise ValueError(
            f"model={name!r} is not a folder, and could not be fetched from the Hugging Face "
            f"hub{at}. Check the name, the network and, for a gated model, HF_TOKEN.\n{error}"
        ) from error


def _sampling_defaults(generation: dict[str, Any]) -> dict[str, Any]:
    defaults = {
        ours: generation[theirs]
        for theirs, ours in _SAMPLING_NAMES.items()
        if generation.get(theirs) is not None
    }
    if generation.get("do_sample") is False:
        defaults["temperature"] = 0.0
    return defaults
