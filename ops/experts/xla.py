"""The grouped product in plain XLA: for any device, for gradients, and as the kernel's reference.

Each tile gets a copy of its expert's weight. `lax.ragged_dot` would instead multiply every row
with every expert, on a CPU.
"""

import jax
import jax.numpy as jnp

from jaxserve.ops.linear.xla import gate


def tile_height(choices: int, count: int) -> int:
    """An expert's average share of the rows, so that experts average at most two tiles."""
    return -(-choices // count)


def grouped_product(
    x: jax.Array,  # [tiles * height, inputs]
    weight: jax.Array,  # [experts, halves, outputs, inputs]; two halves give silu(gate) * up
    owners: jax.Array,  # [tiles]
) -> jax.Array:  # [tiles * height, outputs]
    count, halves, _, inputs = weight.shape
    y = jnp.einsum(
        "tri,toi->tro",
        x.reshape(len(owners), -1, inputs),
        jnp.take(weight.reshape(count, -1, inputs), owners, axis=0, mode="clip"),
        precision="highest" if x.dtype == jnp.float32 else None,
    ).reshape(len(x), -1)
    return gate(y) if halves == 2 else y
