"""A PEFT LoRA adapter, as changes to tensors under their Hugging Face names."""

import math
import numbers
import os
import re
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from jaxserve.files import read_json
from jaxserve.models.weights.checkpoint import read_tensors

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


def read_adapter(folder: Path) -> tuple[dict[str, np.ndarray], dict[str, Any]]:
    """The tensors and the config that PEFT's `save_pretrained` wrote."""
    for file in (CONFIG_FILE, WEIGHTS_FILE):
        if not (folder / file).is_file():
            raise ValueError(f"adapter={str(folder)!r} has no {file}; save it with PEFT")
    return dict(read_tensors(folder / WEIGHTS_FILE)), read_json(folder / CONFIG_FILE)


def changes(
    tensors: Mapping[str, np.ndarray], config: Mapping[str, Any], tied_embeddings: bool
) -> dict[str, LowRank | np.ndarray]:
    """By weight: what to add to it or, for a module that was trained in full, its new value."""
    _check_supported(config)
    found: dict[str, LowRank | np.ndarray] = {}
    factors: dict[str, dict[str, np.ndarray]] = {}
    for stored_name, tensor in tensors.items():
        name = _WRAPPERS.sub("", stored_name)
        match = _FACTOR.fullmatch(name)
        if match:
            sides = factors.setdefault(match["module"], {})
            if match["side"] in sides:
                raise ValueError(f"tensor {stored_name!r} is of a second adapter; give only one")
            sides[match["side"]] = tensor
        elif ".lora_" in name:
            raise ValueError(f"tensor {stored_name!r} is not LoRA on a linear layer; {_ADVICE}")
        else:
            found[name] = tensor
    for module, sides in factors.items():
        found[f"{module}.weight"] = _low_rank(module, sides, config)
    if tied_embeddings:
        _keep_tied(found, config)
    return found


def _check_supported(config: Mapping[str, Any]) -> None:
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


def _keep_tied(found: dict[str, Any], config: Mapping[str, Any]) -> None:
    """Refuses an adapter that unties the head. PEFT does so when it trains the embedding."""
    table = next((x for name, x in found.items() if name.endswith("embed_tokens.weight")), None)
    head = found.pop("lm_head.weight", None)
    if head is not None:
        is_untied = table is None or not np.array_equal(head, table)
    else:
        unties = config.get("modules_to_save") and not config.get("ensure_weight_tying")
        is_untied = table is not None and bool(unties)
    if is_untied:
        raise ValueError(
            "the adapter sets lm_head apart from the embedding that it is tied to; "
            "train it with ensure_weight_tying=True"
        )


def _alpha(module: str, config: Mapping[str, Any]) -> float:
    alpha = config.get("lora_alpha")
    for ending, special in (config.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({ending})", module):
            alpha = special
            break
    if not isinstance(alpha, numbers.Real) or not math.isfinite(alpha):
        raise ValueError(f"the adapter's lora_alpha must be a number, not {alpha!r}")
    return float(alpha)
