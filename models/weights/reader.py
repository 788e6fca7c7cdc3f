"""The one check of incoming tensors, for start-up, conversion, updates and adapters."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxserve.models.layout import Part
from jaxserve.models.sharding import to_devices
from jaxserve.models.weights import arrays
from jaxserve.models.weights.blueprint import HEAD, Blueprint
from jaxserve.models.weights.scaled import Scaled
from jaxserve.ops.fp8.quantized import Quantized, quantize


class Entry(NamedTuple):
    """A tensor that has passed the checks, and its place."""

    leaf: int
    part: Part
    tensor: Any
    is_tied_head: bool  # It came as the output layer, and fills the embedding.


class Reader:
    """Reads one series of (name, tensor) pairs, and knows which weights it has seen."""

    def __init__(
        self,
        blueprint: Blueprint,
        *,
        allow_repeats: bool = False,  # whether a later tensor may replace one of the same name
        # Whether the leaf, as last written, equals a tensor. For callers that write each entry as
        # it comes: by the time of the next, the earlier tensor may have been freed or reused.
        holds: Callable[[int, Any], bool] | None = None,
    ) -> None:
        self._blueprint = blueprint
        self._allow_repeats = allow_repeats
        self._holds = holds
        self._seen: set[tuple[str, bool]] = set()  # each of `Part.fills`, and `is_tied_head`
        self._table: Any = None  # the first end of a tied table, to compare the other with

    def read(self, pairs: Iterable[Any]) -> Iterator[Entry]:
        """Leaves out what fills nothing: computed buffers, value heads, a tied table's copy."""
        for pair in pairs:
            name, tensor = _unpacked(pair)
            if self._blueprint.ignores(name):
                continue
            arrays.check(name, tensor)
            leaf, part = self._blueprint.place(name, tensor.shape)
            entry = Entry(leaf, part, tensor, self._blueprint.is_tied_head(name))
            filled = {(fill, entry.is_tied_head) for fill in part.fills}
            is_repeat = not self._seen.isdisjoint(filled)
            if is_repeat and not self._allow_repeats:
                raise ValueError(f"tensor {name!r} is in the checkpoint twice")
            self._seen |= filled
            if not is_repeat and (part.name, not entry.is_tied_head) in self._seen:
                self._check_tied(entry)
                continue
            can_keep = self._holds is None or isinstance(tensor, jax.Array)
            if self._blueprint.is_tied(name):
                self._table = tensor if can_keep else None
            yield entry

    @property
    def saw_both_ends(self) -> bool:
        """Whether a tied table has come under both of its names."""
        table = self._blueprint.embedding_name
        return {(table, False), (table, True)} <= self._seen

    def missing(self) -> str:
        """Lists the weights that have not come. Empty if they all have."""
        seen = {name for name, _ in self._seen}
        missing = [name for name in self._blueprint.fills if name not in seen]
        more = f" and {len(missing) - 5} more" if len(missing) > 5 else ""
        return ", ".join(missing[:5]) + more

    def check_complete(self) -> None:
        missing = self.missing()
        if missing:
            raise ValueError(f"the checkpoint lacks {missing}")

    def _check_tied(self, entry: Entry) -> None:
        if self._holds is None or self._table is entry.tensor:
            is_equal = arrays.equal(self._table, entry.tensor, self._blueprint.dtype)
        else:
            is_equal = self._holds(entry.leaf, entry.tensor)
        self._table = None
        if not is_equal:
            raise untied_error(self._blueprint)


def untied_error(blueprint: Blueprint) -> ValueError:
    return ValueError(
        f"tensor {HEAD!r} differs from {blueprint.embedding_name!r} although tie_word_embeddings "
        "is true; if it was trained apart, set that to false in config.json"
    )


def load(blueprint: Blueprint, tensors: Iterable[tuple[str, Any]]) -> list[Any]:
    """Fills every weight exactly once. A weight leaves the host as soon as its parts are in."""
    unfinished: dict[int, np.ndarray | Quantized] = {}
    parts_left = [len(weight.fills) for weight in blueprint.weights]
    leaves: dict[int, Any] = {}
    reader = Reader(blueprint, holds=lambda leaf, tensor: arrays.holds(leaves[leaf], tensor))
    for leaf, part, tensor, _ in reader.read(tensors):
        if leaf not in unfinished:
            unfinished[leaf] = _room_for(blueprint, leaf, tensor)
        write_on_host(unfinished[leaf], part, tensor, blueprint.dtype)
        parts_left[leaf] -= len(part.fills)
        if not parts_left[leaf]:
            leaves[leaf] = _uploaded(blueprint, leaf, unfinished.pop(leaf))
    reader.check_complete()
    return [leaves[leaf] for leaf in range(len(blueprint.weights))]


def write_on_host(weight: np.ndarray | Quantized, part: Part, tensor: Any, dtype: np.dtype) -> None:
    """`dtype` is the engine's, to which a tensor is rounded before it is quantized."""
    if isinstance(weight, np.ndarray):
        weight[part.index] = part.to_block(arrays.to_host(tensor, dtype))
        return
    block = tensor.to_block(part, weight.group) if isinstance(tensor, Scaled) else None
    if block is None:
        block = quantize(part.to_block(arrays.to_host(tensor, dtype)), weight.group)
    weight.values[part.index] = block.values
    weight.scales[:, *part.index[:-1]] = block.scales


def _room_for(blueprint: Blueprint, leaf: int, first: Any) -> np.ndarray | Quantized:
    """Floats are gathered as they are, since the device quantizes much faster than NumPy."""
    if isinstance(first, Scaled):
        return jax.tree.map(lambda x: np.empty(x.shape, x.dtype), blueprint.shapes[leaf])
    return np.empty(blueprint.weights[leaf].shape, blueprint.dtype)


def _uploaded(blueprint: Blueprint, leaf: int, weight: np.ndarray | Quantized) -> Any:
    if isinstance(weight, np.ndarray):
        return blueprint.as_stored(leaf, to_devices(weight, blueprint.sharding(leaf)))
    shapes = blueprint.shapes[leaf]
    return jax.tree.map(lambda array, shape: to_devices(array, shape.sharding), weight, shapes)


def _unpacked(pair: Any) -> tuple[str, Any]:
    if not (isinstance(pair, tuple | list) and len(pair) == 2 and isinstance(pair[0], str)):
        raise ValueError(f"weights must hold (name, tensor) pairs, not {type(pair).__name__}")
    return pair[0], pair[1]
