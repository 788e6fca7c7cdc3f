"""Lays `hf_overrides` over the contents of a config.json."""

from collections.abc import Mapping
from typing import Any

_SECTIONS = ("text_config", "vision_config")
_ROPE = ("rope_theta", "rope_scaling", "rope_parameters")


def overridden(config: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """A section is changed key by key. Any other value is replaced whole."""
    changed = dict(config)
    text = config.get("text_config")
    for key, value in overrides.items():
        if isinstance(text, dict) and (key in _ROPE or (key in text and key not in config)):
            raise ValueError(f"hf_overrides: this model reads {key} in text_config; put it there")
        if key in _SECTIONS and isinstance(value, Mapping) and isinstance(config.get(key), dict):
            value = overridden(config[key], value)
        changed[key] = value

    # transformers 5 saves the base of the rope beside its scaling, where neither override may
    # hide the other.
    saved = config.get("rope_parameters")
    if isinstance(saved, dict) and "rope_theta" in saved and not overrides.keys().isdisjoint(_ROPE):
        changed["rope_theta"] = overrides.get("rope_theta", saved["rope_theta"])
        if "rope_parameters" not in overrides:
            changed["rope_parameters"] = saved | {"rope_theta": changed["rope_theta"]}
            if "rope_scaling" in overrides:
                changed["rope_parameters"] = None
    return changed
