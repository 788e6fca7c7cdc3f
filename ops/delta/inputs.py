"""What a Gated DeltaNet layer hands to the function that mixes its tokens."""

from typing import NamedTuple

import jax

from jaxserve.ops.norm import Norm


class DeltaInputs(NamedTuple):
    """The steps left to do travel with the arrays, so that one kernel can do them all.

    Each key head, with its query, serves `value_heads / key_heads` adjacent value heads.
    """

    projected: jax.Array  # [tokens, channels + value_heads * value_dim]: all q, k, v, and then z
    gates: jax.Array  # [tokens, 2 * value_heads]: the logits of all strengths, then of all decays
    taps: jax.Array  # [width, channels]: the convolution of q, k and v; the last is a token's own
    log_rates: jax.Array  # [value_heads]: how fast each head forgets
    decay_bias: jax.Array  # [value_heads]
    norm: Norm  # of each head's result, which is then multiplied by silu(z)
    key_dim: int

    @property
    def channels(self) -> int:
        return self.taps.shape[1]

    @property
    def lookback(self) -> int:
        """The earlier tokens that the convolution reads."""
        return len(self.taps) - 1

    @property
    def value_heads(self) -> int:
        return len(self.log_rates)

    @property
    def value_dim(self) -> int:
        return len(self.norm.scale)

    @property
    def key_heads(self) -> int:
        return (self.channels - self.value_heads * self.value_dim) // (2 * self.key_dim)
