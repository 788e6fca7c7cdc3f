"""An engine that is one rank of a group, each with its own process and its own device.

No rank leads. All of them plan the same steps, because they were given the same requests and the
scheduler decides nothing by a clock. This class checks that their calls match, and limits waits.
"""

from __future__ import annotations

import contextlib
import dataclasses
import hashlib
import os
import secrets
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxserve.config import EngineConfig
from jaxserve.core.request import Request
from jaxserve.engine.engine import Engine
from jaxserve.engine.loras import LoRARequests
from jaxserve.engine.rules import Params
from jaxserve.engine.updates import PeftAdapter
from jaxserve.errors import EngineDeadError
from jaxserve.files import local_path
from jaxserve.models.sharding import split
from jaxserve.models.weights import orbax_format
from jaxserve.models.weights.arrays import to_host
from jaxserve.runtime.devices.distributed import deadline, group_mesh, out_of_step
from jaxserve.sampling_params import RequestOutputKind

_DIGEST_BYTES = 8
# How an error words a difference in the call, in its arguments, and in the history before it.
_DIFFERENCES = (
    "made another call than",
    "has other prompts, parameters, options or hardware than",
    "has slept, reset its cache or loaded weights differently from",
)
_MESSAGE_BYTES = _DIGEST_BYTES * len(_DIFFERENCES)


class GroupEngine(Engine):
    def __init__(self, config: EngineConfig) -> None:
        self.config = config
        self.mesh = group_mesh(config)
        # Paths and card numbers may differ from host to host.
        options = dataclasses.replace(
            config, model="-", tokenizer=None, download_dir=None, devices=None
        )
        self._compare("start", (options, jax.__version__, self.mesh.local_devices[0].device_kind))
        if config.seed is None:
            seed = self._exchange("a seed", secrets.token_bytes(8))[0]
            config = dataclasses.replace(config, seed=int.from_bytes(seed))
        with deadline(config, "the group to load the model"):
            super().__init__(config)
        geometry = self.runner.geometry
        self._agree("ready", (geometry.model, geometry.pages, geometry.kernel))

    def prepare(
        self,
        prompts: Sequence[Any],
        params: Sequence[Params],
        output_kind: RequestOutputKind | None = RequestOutputKind.FINAL_ONLY,
        lora_request: LoRARequests = None,
    ) -> list[Request]:
        try:
            return super().prepare(prompts, params, output_kind, lora_request)
        except ValueError as error:
            self._agree("generate", type(error))  # Ranks that accepted it would wait for this one.
            raise

    def add(self, requests: Iterable[Request]) -> None:
        requests = list(requests)
        self._check_call("generate", [_described(request) for request in requests])
        super().add(requests)

    def step(self) -> list[Request]:
        with self._collective("the group to finish a step"):
            return super().step()

    def recover(self) -> None:
        if self.abandoned and self.busy:
            self._leave_group()  # interrupted between two steps, while the others go on
        super().recover()

    def _rebuild(self) -> None:
        """One rank cannot start afresh alone."""
        self._leave_group()

    # Reading a weight gathers it from the group. Writing one, and sleep, involve no other rank.

    def merge_lora(self, adapter: PeftAdapter, config: Any) -> int:
        self._check_call("merge_lora", adapter is None)
        with deadline(self.config, "the group to merge an adapter"):
            return super().merge_lora(adapter, config)

    def read_weights(self, as_stored: bool = False) -> dict[str, Any]:
        self._check_call("get_weights")
        with deadline(self.config, "the group to gather the weights"):
            return super().read_weights(as_stored)

    def save_checkpoint(self, path: str | os.PathLike[str]) -> None:
        """The first rank writes, and tells the others whether it could."""
        folder = local_path("path", path)
        weights = self.read_weights(as_stored=True)
        failure = None
        if self.mesh.devices[0].process_index == jax.process_index():
            try:
                orbax_format.save(folder, self.settings_files(), weights)
            except Exception as error:
                failure = error
        answers = self._exchange("the checkpoint to be written", bytes([failure is not None]))
        if any(answers[0]):
            raise failure or ValueError(f"the group's first rank could not save to {path}")

    def close(self) -> None:
        if not out_of_step.is_set():  # Freeing waits for the device, which may be stuck.
            super().close()

    def _check_call(self, call: str, arguments: object = None) -> None:
        """Returns once every rank has made this call, with the same history behind it."""
        self.recover()
        asleep = sorted(self.readiness.asleep)
        history = (self.updates.version, asleep, self.scheduler.pool.free_pages())
        self._agree(call, arguments, history)

    def _agree(self, call: str, arguments: object, history: object = None) -> None:
        """`_compare`, for an engine that has been built and so may have died."""
        self.readiness.check_alive()
        self._compare(call, arguments, history)

    def _compare(self, call: str, arguments: object, history: object = None) -> None:
        """Raises on every rank if any of them passed other values."""
        digests = _digest(call) + _digest(arguments) + _digest(history)
        first, *others = self._exchange(f"the group to call {call}", digests)
        leader, *ranks = (device.process_index for device in self.mesh.devices)
        for rank, other in zip(ranks, others, strict=True):
            for index, difference in enumerate(_DIFFERENCES):
                digest = slice(index * _DIGEST_BYTES, (index + 1) * _DIGEST_BYTES)
                if other[digest] != first[digest]:
                    self._mark_dead()
                    raise EngineDeadError(
                        f"in {call}, rank {rank} {difference} rank {leader}; the ranks of a "
                        "group must make the same calls with the same arguments"
                    )

    def _exchange(self, awaited: str, message: bytes) -> list[bytes]:
        """Every rank's message. All are padded alike, so that mismatched calls cannot hang."""
        row = np.frombuffer(message.ljust(_MESSAGE_BYTES, b"\0"), np.uint8)[None]
        with self._collective(awaited):
            shape = (self.mesh.size, row.size)
            rows = jax.make_array_from_callback(shape, split(self.mesh, 0), lambda _: row)
            return [row.tobytes()[: len(message)] for row in to_host(rows, row.dtype)]

    @contextlib.contextmanager
    def _collective(self, awaited: str) -> Iterator[None]:
        """For work that the ranks do together, which none can finish if one does not."""
        try:
            with deadline(self.config, awaited):
                yield
        except BaseException as error:
            self._leave_group()
            if not isinstance(error, Exception):
                raise
            raise EngineDeadError(
                f"rank {jax.process_index()} failed, or lost another, while waiting for {awaited}; "
                f"start all ranks again ({error})"
            ) from error

    def _leave_group(self) -> None:
        self._mark_dead()
        out_of_step.set()

    def _mark_dead(self) -> None:
        # The first exchanges come before the engine is built, and their failure leaves none.
        if hasattr(self, "readiness"):
            self.readiness.dead = True


def _digest(value: object) -> bytes:
    text = repr(value).encode(errors="replace")
    return hashlib.blake2b(text, digest_size=_DIGEST_BYTES).digest()


def _described(request: Request) -> tuple[Any, ...]:
    """All that decides a request's steps, in a form that equal requests print alike."""
    params = vars(request.params) | {"logits_processors": bool(request.params.logits_processors)}
    keys = [seq.random_key for seq in request.sequences]
    return request.prompt.fingerprint(), params, keys, request.beams and request.beams.params
