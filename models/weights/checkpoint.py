"""A Hugging Face checkpoint, on the hub or in a folder."""

import dataclasses
import json
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
from safetensors import SafetensorError, safe_open

from jaxserve.config import EngineConfig
from jaxserve.files import TOKENIZER_FILES, local_path
from jaxserve.models.families import read_config
from jaxserve.models.families.quantized import FP8_SETTINGS, read_quantization
from jaxserve.models.spec import ModelConfig
from jaxserve.models.weights import hub, orbax_format
from jaxserve.models.weights.generation import read_generation_config, sampling_defaults
from jaxserve.models.weights.overrides import overridden
from jaxserve.models.weights.scaled import paired
from jaxserve.ops.fp8.quantized import FP8
from jaxserve.progress import ProgressBar
from jaxserve.settings_files import dict_of, naming, read_json, string

_WEIGHTS = "model.safetensors"
_INDEX = "model.safetensors.index.json"
_MODEL_SETTINGS = ("config.json", "generation_config.json", "*processor_config.json")
_SMALL_FILES = (*_MODEL_SETTINGS, *TOKENIZER_FILES, _INDEX, orbax_format.MANIFEST)
_FP8 = "F8_E4M3"
_FLOATS: dict[str, Any] = {
    _FP8: FP8,
    "BF16": ml_dtypes.bfloat16,
    "F16": np.float16,
    "F32": np.float32,
    "F64": np.float64,
}
_PICKLES = (".bin", ".pt", ".pth", ".ckpt")
_NO_PICKLES = (
    "weights are read from safetensors files only, since a pickle can run code. To convert a "
    "pytorch_model.bin that you trust, load the model with transformers' from_pretrained and "
    "write it with save_pretrained"
)

# Says by a tensor's name whether its values are needed, or only its shape and dtype.
NeedsValues = Callable[[str], bool]


def _always(name: str) -> bool:
    return True


@dataclass(frozen=True)
class Checkpoint:
    folder: Path
    config: ModelConfig
    sampling_defaults: dict[str, Any]  # under the names that `SamplingParams` uses
    hub_name: str | None = None
    access: hub.Access = hub.DEFAULT_ACCESS
    overrides: Mapping[str, Any] | None = None  # of config.json

    @classmethod
    def of(cls, config: EngineConfig) -> "Checkpoint":
        """The checkpoint that an engine's options name."""
        access = hub.Access(config.download_dir, config.hf_token)
        checkpoint = cls.open(config.model, config.revision, access, config.hf_overrides)
        return checkpoint.quantized() if config.quantization else checkpoint

    def quantized(self) -> "Checkpoint":
        """With settings that call for FP8, unless its own do. A save then opens in FP8 too."""
        own = self.config.quantization
        if own and own.targets:
            return self
        settings = FP8_SETTINGS | {"weight_block_size": own.block if own else None}
        overrides = {**(self.overrides or {}), "quantization_config": settings}
        quantization = read_quantization(overrides)
        config = dataclasses.replace(self.config, quantization=quantization)
        return dataclasses.replace(self, config=config, overrides=overrides)

    @classmethod
    def open(
        cls,
        model: str | Path,
        revision: str | None = None,
        access: hub.Access = hub.DEFAULT_ACCESS,
        overrides: Mapping[str, Any] | None = None,
    ) -> "Checkpoint":
        """Find a model and read its settings. The weights are not fetched until they are read."""
        folder = local_path("model", model)
        hub_name = None
        if not folder.is_dir():
            if isinstance(model, Path) or folder.exists() or model.startswith(("/", ".", "~")):
                raise ValueError(f"model={str(model)!r} is not a folder; give a folder or hub name")
            folder = hub.download(model, revision, _SMALL_FILES, quiet=True, access=access)
            hub_name = model
        else:
            _refuse_revision("revision", revision, folder)
        config_file = folder / "config.json"
        if not config_file.is_file():
            is_adapter = (folder / "adapter_config.json").is_file()
            advice = "; give this adapter to merge_lora on its base model" if is_adapter else ""
            raise ValueError(
                f"model={str(model)!r} has no config.json, so it is not a checkpoint{advice}"
            )

        generation = read_generation_config(folder / "generation_config.json")
        settings = overridden(read_json(config_file), overrides or {})
        with naming(f"{config_file} with hf_overrides" if overrides else config_file):
            config = read_config(settings, generation)
        return cls(folder, config, sampling_defaults(generation), hub_name, access, overrides)

    def tensors(self, needs_values: NeedsValues = _always) -> Iterator[tuple[str, Any]]:
        """Each stored tensor with its name, read from disk only when its turn comes.

        It is a NumPy array, or if it is in FP8 a `Scaled`.
        """
        if orbax_format.is_orbax(self.folder):
            self._fetch([f"{orbax_format.weights_folder(self.folder).name}/*"])
            yield from orbax_format.tensors(self.folder)  # whole, since each has a checksum
        elif self.config.quantization:
            block = self.config.quantization.block
            yield from paired(self._safetensors(needs_values), lambda _: block)
        else:
            yield from self._safetensors(needs_values)

    def _safetensors(self, needs_values: NeedsValues) -> Iterator[tuple[str, np.ndarray]]:
        files = self._weight_files()
        size = sum(file.stat().st_size for file in files)
        style: dict[str, Any] = dict(unit="B", unit_scale=True, delay=1)
        with ProgressBar(desc="Loading weights", total=size, **style) as bar:
            for file in files:
                for name, tensor in read_tensors(file, needs_values):
                    yield name, tensor
                    bar.update(tensor.nbytes)

    def settings(
        self, tokenizer: str | None = None, tokenizer_revision: str | None = None
    ) -> dict[str, bytes]:
        """The files that go with the weights, by name. The tokenizer's may come from elsewhere."""
        model_files = _read_files(self.folder, _MODEL_SETTINGS)
        if self.overrides:
            settings = overridden(read_json(self.folder / "config.json"), self.overrides)
            model_files["config.json"] = json.dumps(settings, indent=2).encode()
        _, folder = self.find_tokenizer(tokenizer, tokenizer_revision)
        return model_files | _read_files(folder, TOKENIZER_FILES)

    def find_tokenizer(
        self, tokenizer: str | None, revision: str | None
    ) -> tuple[str | None, Path]:
        """The tokenizer's name, if it is on the hub, and the folder that has its files."""
        name = tokenizer or self.hub_name
        if name == self.hub_name and name and not revision:
            return name, self.folder
        folder = local_path("tokenizer", name) if name else self.folder
        if not name or folder.is_dir():
            _refuse_revision("tokenizer_revision", revision, folder)
            return None, folder
        return name, hub.download_tokenizer(name, revision, self.access)

    def _weight_files(self) -> list[Path]:
        names = [_WEIGHTS]
        if not (self.folder / _WEIGHTS).is_file() and (self.folder / _INDEX).is_file():
            index = read_json(self.folder / _INDEX, {"weight_map": dict_of(string)})
            names = sorted(set(index.get("weight_map", {}).values()))
            if not names:
                raise ValueError(f"{self.folder / _INDEX}: weight_map must name the weights' files")
        files = [self.folder / name for name in names]
        if not all(file.is_file() for file in files):
            self._fetch(names)
        for file in files:
            if not file.is_file():
                advice = _NO_PICKLES if file.name == _WEIGHTS else f"{_INDEX} lists it"
                raise ValueError(f"{self.hub_name or self.folder} has no {file.name}; {advice}")
        return files

    def _fetch(self, patterns: list[str]) -> None:
        if self.hub_name:
            # A snapshot's folder is named after its commit, so the weights match the config.
            commit = self.folder.name
            hub.download(self.hub_name, commit, patterns, quiet=False, access=self.access)


def _refuse_revision(field: str, revision: str | None, folder: Path) -> None:
    if revision not in (None, "main"):  # Programs pass "main" when they were given none.
        raise ValueError(f"{field}={revision!r} needs a hub name, but {folder} is a folder")


def read_tensors(
    file: Path, needs_values: NeedsValues = _always
) -> Iterator[tuple[str, np.ndarray]]:
    """A tensor whose values are not needed comes as zeros that take no memory."""
    starts: dict[str, int] = {}
    try:
        with safe_open(file, framework="numpy") as stored:
            for name in stored.keys():  # noqa: SIM118  (not a dict)
                header = stored.get_slice(name)
                dtype = header.get_dtype()
                if dtype.startswith(("F4", "F6_", "F8")) and dtype != _FP8:
                    raise ValueError(
                        f"tensor {name!r} is {dtype}; that quantization is not supported"
                    )
                if dtype in _FLOATS and not needs_values(name):
                    yield name, np.broadcast_to(np.zeros((), _FLOATS[dtype]), header.get_shape())
                elif dtype == _FP8:
                    starts = starts or _starts(file)
                    shape = header.get_shape()
                    values = np.fromfile(file, FP8, math.prod(shape), offset=starts[name])
                    yield name, values.reshape(shape)
                else:
                    yield name, stored.get_tensor(name)
    except SafetensorError as error:
        if file.suffix in _PICKLES:
            raise ValueError(f"{file} is not a safetensors file; {_NO_PICKLES}") from None
        raise ValueError(f"{file} is damaged ({error}); download or save it again") from None
    except OSError as error:
        raise ValueError(f"{file} cannot be read ({error})") from None


def _starts(file: Path) -> dict[str, int]:
    """Where each tensor's bytes begin. NumPy has no name for FP8, so safetensors cannot read it."""
    with file.open("rb") as stored:
        length = int.from_bytes(stored.read(8), "little")
        header = json.loads(stored.read(length))
    header.pop("__metadata__", None)
    return {name: 8 + length + entry["data_offsets"][0] for name, entry in header.items()}


def _read_files(folder: Path, patterns: Iterable[str]) -> dict[str, bytes]:
    contents = {}
    for pattern in patterns:
        for file in folder.glob(pattern):
            if file.is_file():
                contents[file.relative_to(folder).as_posix()] = file.read_bytes()
    return contents
