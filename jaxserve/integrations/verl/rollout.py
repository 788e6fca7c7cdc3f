"""The side of a trainer's rank: it wakes the engine, and sends it the weights.

They cross in Ray's object store, which is shared memory, a bucket at a time.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
import ray
from verl.workers.rollout.base import BaseRollout
from verl.workers.rollout.utils import ensure_async_iterator

from jaxserve.integrations.verl.server import server_name
from jaxserve.models.weights.arrays import check, to_host

_MOST_BUCKET_BYTES = 2**29  # More would gain nothing, and a full object store spills to disk.


class JaxserveRollout(BaseRollout):
    def __init__(
        self, config: Any, model_config: Any, device_mesh: Any, replica_rank: int = -1
    ) -> None:
        super().__init__(config, model_config, device_mesh)
        model = self.model_config
        has_lora = model.lora_rank or model.lora.get("rank") or model.lora_adapter_path
        if has_lora and not model.lora.get("merge"):
            raise ValueError(
                "jaxserve takes LoRA merged; set actor_rollout_ref.model.lora.merge=True"
            )
        group, place = divmod(int(os.environ["RANK"]), self.config.tensor_model_parallel_size)
        self.replica_rank = group if replica_rank == -1 else replica_rank
        self._leads = place == 0  # one rank speaks for those that share an engine

    async def resume(self, tags: Sequence[str]) -> None:
        await self._call("wake_up", tags)

    async def release(self) -> None:
        await self._call("sleep")

    async def update_weights(
        self,
        weights: Any,
        wire_format: str = "named_tensors",
        global_steps: int | None = None,
        **_: Any,
    ) -> None:
        if wire_format != "named_tensors":
            raise ValueError(f"jaxserve takes whole tensors, not wire_format={wire_format!r}")
        dtype = jnp.dtype(self.config.dtype)
        megabytes = self.config.checkpoint_engine.update_weights_bucket_megabytes
        limit = min(megabytes * 2**20, _MOST_BUCKET_BYTES)
        bucket: dict[str, np.ndarray] = {}
        # Gathering a sharded weight takes every rank, so all of them read to the end.
        async for name, tensor in ensure_async_iterator(weights):
            if not self._leads:
                continue
            check(name, tensor)
            # Ray shares an array without a further copy only if its dtype is one of NumPy's own.
            bucket[name] = to_host(tensor, dtype).view(f"u{dtype.itemsize}")
            if sum(array.nbytes for array in bucket.values()) >= limit:
                await self._call("load_weights", bucket, dtype.name)
                bucket = {}
        await self._call("load_weights", bucket, dtype.name)
        if global_steps is not None:
            await self._call("set_global_steps", global_steps)

    async def _call(self, method: str, *arguments: Any) -> None:
        if self._leads:
            server = ray.get_actor(server_name(self.replica_rank))
            await getattr(server, method).remote(*arguments)
