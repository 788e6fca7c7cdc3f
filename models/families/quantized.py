"""Reads config.json's `quantization_config`, in Qwen's form or that of compressed-tensors."""

import re
from collections.abc import Mapping
from typing import Any, NoReturn

from jaxserve.models.quantization import Quantization
from jaxserve.settings_files import (
    Fields,
    checked,
    dict_of,
    integer,
    list_of,
    optional,
    section,
    string,
)

Json = Mapping[str, Any]
# What `quantization="fp8"` stands for.
FP8_SETTINGS = {"quant_method": "fp8", "activation_scheme": "dynamic"}

_NAMES = optional(list_of(string))
_BLOCK = optional(list_of(integer(1, 2**20)))
_SCHEME: Fields = {
    "targets": _NAMES,
    "weights": optional(section({"block_structure": _BLOCK})),
    "input_activations": optional(section({})),
}
_SETTINGS: Fields = {
    "weight_block_size": _BLOCK,
    "modules_to_not_convert": _NAMES,
    "ignored_layers": _NAMES,
    "ignore": _NAMES,
    "config_groups": optional(dict_of(section(_SCHEME))),
    "sparsity_config": optional(section({})),
}


def read_quantization(config: Json) -> Quantization | None:
    sources = config, config.get("text_config") or {}
    for field in ("quantization_config", "compression_config", "quantization"):
        for source in sources:
            if source.get(field):
                return _read(field, checked(source, {field: section(_SETTINGS)})[field])
    return None


def _read(field: str, settings: Json) -> Quantization:
    method = settings.get("quant_method")
    if method == "fp8":
        return _read_fp8(field, settings)
    if method == "compressed-tensors":
        return _read_compressed_tensors(field, settings)
    _refuse(f"{field}.quant_method", method, "'fp8' and 'compressed-tensors'")


def _read_fp8(field: str, settings: Json) -> Quantization:
    for key, supported in dict(fmt="e4m3", expert_dtype="fp8").items():
        _require(field, settings, key, supported)
    ignored = []
    for key in ("modules_to_not_convert", "ignored_layers"):
        for name in settings.get(key) or ():
            # As in transformers: a pattern for a module or for one around it, or a name's end.
            pattern = _pattern(f"{field}.{key}", name.removesuffix("."))
            ignored.append(rf"(?:{pattern})(?:\..*)?|.*{re.escape(name)}")
    block = _block(f"{field}.weight_block_size", settings.get("weight_block_size"))
    return Quantization(block, ignored=tuple(ignored))


def _read_compressed_tensors(field: str, settings: Json) -> Quantization:
    _require(f"{field}.sparsity_config", settings.get("sparsity_config") or {}, "format", "dense")
    if settings.get("transform_config"):
        raise ValueError(f"{field}.transform_config is not supported; use the model's original")
    blocks = set()
    targets = []
    for name, scheme in (settings.get("config_groups") or {}).items():
        path = f"{field}.config_groups.{name}"
        weights = scheme.get("weights") or {}
        _require_fp8(f"{path}.weights", weights)
        strategy = weights.get("strategy") or "tensor"
        if strategy not in ("tensor", "channel", "block"):
            _refuse(f"{path}.weights.strategy", strategy, "'tensor', 'channel' and 'block'")
        if strategy == "block":
            sizes = weights.get("block_structure") or []
            blocks.add(_block(f"{path}.weights.block_structure", sizes))
        _require(path, scheme, "output_activations", None)
        # Every FP8 product rounds its input. So weights meant for unrounded ones are dequantized.
        if scheme.get("input_activations"):
            _require_fp8(f"{path}.input_activations", scheme["input_activations"])
            targets += [_target(f"{path}.targets", name) for name in scheme.get("targets") or ()]
    if len(blocks) > 1:
        raise ValueError(f"{field} has more than one block_structure, which is not supported")
    ignored = [_target(f"{field}.ignore", name) for name in settings.get("ignore") or ()]
    return Quantization(next(iter(blocks), None), tuple(targets), tuple(ignored))


def _target(field: str, name: str) -> str:
    """compressed-tensors names a module by its class, by a pattern for its start, or in full."""
    if name == "Linear":
        return ".*"
    if name.startswith("re:"):
        return f"(?:{_pattern(field, name.removeprefix('re:'))}).*"
    return re.escape(name)


def _pattern(field: str, pattern: str) -> str:
    try:
        re.compile(f"(?:{pattern})")
    except re.error as error:
        raise ValueError(f"{field} has {pattern!r}, a bad regex: {error}") from None
    return pattern


def _block(field: str, sizes: list[int] | None) -> tuple[int, int] | None:
    if sizes is None:
        return None
    if len(sizes) != 2:
        raise ValueError(f"{field} must be two sizes; got {sizes}")
    return sizes[0], sizes[1]


def _require_fp8(field: str, arguments: Json) -> None:
    kind = f"{arguments.get('type', 'int')}{arguments.get('num_bits', 8)}"
    if kind != "float8":
        _refuse(f"{field}.type", kind, "'float8'")
    _require(field, arguments, "symmetric", True)


def _require(field: str, settings: Json, key: str, supported: object) -> None:
    if settings.get(key) not in (None, supported):
        _refuse(f"{field}.{key}", settings[key], repr(supported))


def _refuse(field: str, value: object, supported: str) -> NoReturn:
    raise ValueError(
        f"{field}={value!r} is not supported, only {supported}; use the model's FP8 checkpoint, "
        'or its original with quantization="fp8"'
    )
