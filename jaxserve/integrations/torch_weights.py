"""A PyTorch model's weights as the engine takes them: whole, and with any LoRA merged."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_WRAPPERS = ("_orig_mod", "_checkpoint_wrapped_module")


def merged_weights(model: Any) -> Iterator[tuple[str, Any]]:
    """A PyTorch model's tensors for `load_weights`, one at a time, with any LoRA added in.

    The model is left as it is. If it is sharded, every rank must read this to the end.
    """
    if hasattr(model, "get_base_model"):
        if model.active_peft_config.peft_type != "LORA":
            raise ValueError(f"peft_type must be LORA, not {model.active_peft_config.peft_type}")
        model = model.get_base_model()
        table = model.get_input_embeddings()
        head = model.get_output_embeddings()
        adapted = hasattr(table, "lora_A") or hasattr(head, "lora_A")
        if model.config.tie_word_embeddings and (adapted or table.weight is not head.weight):
            raise ValueError("the adapter sets lm_head apart from the embedding that it is tied to")
    return _walk(model, "")


def _walk(module: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    if hasattr(module, "_fsdp_wrapped_module"):
        raise ValueError("FSDP 1 is not supported; set fsdp_version to 2")
    if hasattr(module, "lora_A"):
        yield from _merged(module, prefix)
    elif hasattr(module, "original_module"):  # PEFT's wrapper round a module trained in full
        copies = getattr(module, "modules_to_save", None)
        if copies is None:
            raise ValueError(f"{prefix[:-1]} has a kind of adapter that cannot be merged")
        active = (copies[name] for name in module.active_adapters if name in copies)
        yield from _walk(next(active, module.original_module), prefix)
    else:
        for name, parameter in module.named_parameters(recurse=False):
            with _gathered([parameter]):
                yield prefix + name, _whole(parameter)
        for name, child in module.named_children():
            yield from _walk(child, prefix if name in _WRAPPERS else f"{prefix}{name}.")


def _merged(layer: Any, prefix: str) -> Iterator[tuple[str, Any]]:
    """Out of place: PEFT's own merge and unmerge would round the frozen weights at every step."""
    base = layer.get_base_layer()
    is_plain = not (layer.lora_variant or layer.lora_embedding_A or any(layer.lora_bias.values()))
    if not is_plain or type(base).__name__.removeprefix("FSDP") != "Linear":
        raise ValueError(f"{prefix[:-1]} must be plain LoRA on a linear layer, not quantized")
    with _gathered(list(layer.parameters())):
        weight = _whole(base.weight).float()
        for name in layer.active_adapters:
            if name in layer.lora_A and not (layer.disable_adapters or layer.merged):
                a, b = (_whole(side[name].weight).float() for side in (layer.lora_A, layer.lora_B))
                weight = weight.addmm(b, a, alpha=layer.scaling[name])
        yield f"{prefix}weight", weight
        if base.bias is not None:
            yield f"{prefix}bias", _whole(base.bias)


def _gathered(parameters: list[Any]) -> contextlib.AbstractContextManager[Any]:
    """DeepSpeed's ZeRO-3 leaves a parameter empty outside such a block."""
    if not any(hasattr(parameter, "ds_id") for parameter in parameters):
        return contextlib.nullcontext()
    import deepspeed

    return deepspeed.zero.GatheredParameters(parameters)


def _whole(parameter: Any) -> Any:
    tensor = parameter.detach()
    if not hasattr(tensor, "full_tensor"):
        return tensor
    # FSDP may keep its shards on the host, where NCCL cannot gather them.
    return tensor.to(tensor.device_mesh.device_type).full_tensor()
