"""Which of a model's weights are held in FP8, and how they are scaled."""

import functools
import math
import re
from collections.abc import Sequence
from dataclasses import dataclass

from jaxserve.models.layout import Weight

# The modules of a layer that are worth it. Routers, gates and norms are small, and sensitive.
_PRODUCTS = re.compile(r"\.((q|k|v|o|out|gate|up|down|gate_up)_proj|in_proj_(qkv|z))$")


@dataclass(frozen=True)
class Quantization:
    """FP8 weights and activations. The patterns are matched against a module's whole name."""

    block: tuple[int, int] | None = None  # the outputs and inputs of a checkpoint's scale
    targets: tuple[str, ...] = (".*",)
    ignored: tuple[str, ...] = ()

    def covers(self, weight: Weight, renamed: Sequence[tuple[str, str]]) -> bool:
        """For a weight of a layer. One that joins several modules needs all to be covered."""
        modules = [name.removesuffix(".weight") for name in weight.fills]
        return all(self._covers(module, renamed) for module in modules)

    def group(self, weight: Weight, shards: int) -> int:
        """The inputs that share a scale. No group spans two devices."""
        inputs = weight.shape[-1]
        is_divided = shards > 1 and weight.splits_inputs
        if is_divided:
            inputs //= shards
        if self.block is None:
            return inputs
        return math.gcd(inputs, self.block[1]) if is_divided else min(inputs, self.block[1])

    def _covers(self, module: str, renamed: Sequence[tuple[str, str]]) -> bool:
        if not _PRODUCTS.search(module):
            return False
        names = [module]
        for other, published in renamed:
            if module.startswith(published):
                names.append(other + module.removeprefix(published))
        is_target = any(map(_any_of(self.targets).fullmatch, names))
        return is_target and not any(map(_any_of(self.ignored).fullmatch, names))


@functools.lru_cache(maxsize=16)
def _any_of(patterns: tuple[str, ...]) -> re.Pattern[str]:
    return re.compile("|".join(f"(?:{pattern})" for pattern in patterns))
