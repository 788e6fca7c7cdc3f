"""A PEFT LoRA adapter, as changes to tensors under their Hugging Face names."""

import math
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.models.weights import arrays
from jaxserve.models.weights.blueprint import HEAD, Blueprint, unwrapped
from jaxserve.models.weights.checkpoint import read_tensors
from jaxserve.models.weights.reader import Reader
from jaxserve.settings_files import (
    Fields,
    checked,
    dict_of,
    flag,
    naming,
    number,
    optional,
    read_json,
)

CONFIG_FILE = "adapter_config.json"
WEIGHTS_FILE = "adapter_model.safetensors"
# A live model's names have the adapter's own name in them, and a saved adapter's do not.
_FACTOR = re.compile(r"(?P<module>.+)\.lora_(?P<side>[AB])(\.[^.]+)?\.weight")
_WRAPPERS = re.compile(r"^base_model\.model\.|(?<=\.)(base_layer|modules_to_save\.[^.]+)\.")
# Settings under which the merged weight is not `base + scale * B @ A`.
_UNSUPPORTED = (
    "use_dora",
    "use_qalora",
    "lora_bias",
    "fan_in_fan_out",
    "layer_replication",
    "target_parameters",
    "trainable_token_indices",
    "alora_invocation_tokens",
    "arrow_config",
    "use_bdlora",
)
_FIELDS: Fields = {
    "lora_alpha": number(),
    "alpha_pattern": optional(dict_of(number())),
    "use_rslora": optional(flag),
    "use_dora": optional(flag),
    "use_qalora": optional(flag),
    "lora_bias": optional(flag),
    "fan_in_fan_out": optional(flag),
    "ensure_weight_tying": optional(flag),
}
# These start an adapter as a part of the base weight, and leave only the rest in the base.
_SPLITTING_INITS = ("pissa", "olora", "corda", "astra", "loftq", "lora_ga")
_ADVICE = "merge the adapter in the trainer, and give the result to load_weights"
_ROWS_AT_ONCE = 256


@dataclass(frozen=True)
class LowRank:
    left: np.ndarray  # [outputs, rank] float32, scaled
    right: np.ndarray  # [rank, inputs] float32

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), self.right.shape[1]

    def added_to(self, base: np.ndarray) -> np.ndarray:
        """Summed in float32 and rounded once."""
        merged = np.empty_like(base)

        def fill(start: int) -> None:
            rows = slice(start, start + _ROWS_AT_ONCE)
            merged[rows] = self.left[rows] @ self.right + base[rows].astype(np.float32)

        with ThreadPoolExecutor(min(16, os.cpu_count() or 1)) as pool:
            list(pool.map(fill, range(0, len(base), _ROWS_AT_ONCE)))
        return merged


@dataclass
class Change:
    """What an adapter does to one weight. PEFT saves both parts for an adapted `lm_head`."""

    replacement: np.ndarray | None = None
    low_rank: LowRank | None = None

    def applied_to(self, base: np.ndarray) -> np.ndarray:
        start = base if self.replacement is None else self.replacement
        return start if self.low_rank is None else self.low_rank.added_to(start)


def read_adapter(folder: Path, blueprint: Blueprint) -> dict[str, Change]:
    """The changes of the adapter that PEFT's `save_pretrained` wrote."""
    if not (folder / CONFIG_FILE).is_file():
        raise ValueError(f"adapter={str(folder)!r} has no {CONFIG_FILE}; save it with PEFT")
    if not (folder / WEIGHTS_FILE).is_file():
        raise ValueError(
            f"adapter={str(folder)!r} has no {WEIGHTS_FILE}; to convert an adapter_model.bin, "
            "load it with PEFT and write it with save_pretrained"
        )
    config = read_json(folder / CONFIG_FILE)
    tensors = dict(read_tensors(folder / WEIGHTS_FILE))
    return changes(tensors, config, blueprint, source=folder / CONFIG_FILE)


def changes(
    tensors: Mapping[str, Any],
    config: Mapping[str, Any],
    blueprint: Blueprint,
    source: Path | str = "config",  # of the config, for errors
) -> dict[str, Change]:
    """By the published name of each weight that the adapter changes."""
    with naming(source):
        config = checked(config, _FIELDS)
        _check_supported(config)
    whole, factors = _sorted_out(tensors, blueprint)
    if blueprint.config.tied_embeddings:
        _check_tied(whole, factors, config, blueprint)
    found: dict[str, Change] = {}
    for entry in Reader(blueprint).read(whole.items()):
        found[entry.part.name] = Change(replacement=entry.tensor)
    for module, sides in factors.items():
        low_rank = _low_rank(module, sides, config)
        _, part = blueprint.place(f"{module}.weight", low_rank.shape)
        found.setdefault(part.name, Change()).low_rank = low_rank
    if not found:
        raise ValueError("the adapter has no tensors; merge_lora(None) restores the base model")
    return found


def _sorted_out(
    tensors: Mapping[str, Any], blueprint: Blueprint
) -> tuple[dict[str, np.ndarray], dict[str, dict[str, np.ndarray]]]:
    """The whole tensors by name, and each module's factors by side, in float32 on the host."""
    whole: dict[str, np.ndarray] = {}
    factors: dict[str, dict[str, np.ndarray]] = {}
    for stored_name, stored in tensors.items():
        if not isinstance(stored_name, str):
            raise ValueError(f"the adapter's tensors must have names, not {stored_name!r}")
        name = _WRAPPERS.sub("", unwrapped(stored_name))
        if blueprint.ignores(name):
            continue
        if ".mlp.experts." in name:
            raise ValueError(
                f"tensor {stored_name!r} adapts the experts, which is not supported; {_ADVICE}"
            )
        arrays.check(stored_name, stored)
        tensor = arrays.to_host(stored, np.dtype(np.float32))
        match = _FACTOR.fullmatch(name)
        if match:
            first = factors.setdefault(match["module"], {}).setdefault(match["side"], tensor)
        elif ".lora_" in name:
            raise ValueError(f"tensor {stored_name!r} is not LoRA on a linear layer; {_ADVICE}")
        else:
            first = whole.setdefault(blueprint.published_name(name), tensor)
        if first is not tensor and (match or not np.array_equal(first, tensor)):
            raise ValueError(f"tensor {stored_name!r} is of a second adapter; give only one")
    return whole, factors


def _check_supported(config: Mapping[str, Any]) -> None:
    if "lora_alpha" not in config:
        raise ValueError("the adapter's lora_alpha is missing")
    for pattern in config.get("alpha_pattern") or ():
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"alpha_pattern has {pattern!r}, a bad regex: {error}") from None
    kind = config.get("peft_type", "LORA")
    if kind != "LORA":
        raise ValueError(f"the adapter's peft_type is {kind!r}, not LORA; {_ADVICE}")
    for setting in _UNSUPPORTED:
        if config.get(setting):
            raise ValueError(f"the adapter's {setting} is not supported; {_ADVICE}")
    init = config.get("init_lora_weights")
    if str(init).lower().startswith(_SPLITTING_INITS):
        raise ValueError(
            f"the adapter's init_lora_weights={init!r} changes the base weights too; {_ADVICE}. "
            "If the engine has the changed weights already, set it to True"
        )


def _low_rank(module: str, sides: Mapping[str, np.ndarray], config: Mapping[str, Any]) -> LowRank:
    a = sides.get("A")
    b = sides.get("B")
    if a is None or b is None or not (a.ndim == b.ndim == 2 and b.shape[1] == len(a) > 0):
        raise ValueError(f"{module} must have a lora_A and a lora_B of the same rank")
    rank = len(a)
    divisor = math.sqrt(rank) if config.get("use_rslora") else rank
    scale = _alpha(module, config) / divisor
    return LowRank(scale * b.astype(np.float32), a.astype(np.float32))


def _check_tied(
    whole: Mapping[str, np.ndarray],
    factors: Mapping[str, object],
    config: Mapping[str, Any],
    blueprint: Blueprint,
) -> None:
    """Refuses an adapter that unties the head. PEFT does so when it trains the embedding."""
    table = whole.get(blueprint.embedding_name)
    if any(blueprint.is_tied(f"{module}.weight") for module in factors):
        is_untied = True
    elif HEAD in whole:
        is_untied = table is None or not np.array_equal(whole[HEAD], table)
    else:
        unties = config.get("modules_to_save") and not config.get("ensure_weight_tying")
        is_untied = table is not None and bool(unties)
    if is_untied:
        raise ValueError(
            "the adapter sets lm_head apart from the embedding that it is tied to; "
            "train it with ensure_weight_tying=True"
        )


def _alpha(module: str, config: Mapping[str, Any]) -> float:
    for ending, alpha in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({ending})", module):
            return alpha
    return config["lora_alpha"]
