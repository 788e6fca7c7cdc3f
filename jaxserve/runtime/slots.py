"""Writes what is constant about a sequence into its slot on the device, once."""

from __future__ import annotations

import math

import jax
import numpy as np

from jaxserve.core.constraints import mask_words
from jaxserve.core.plan import Admission
from jaxserve.ops.sampling.pipeline import FLOAT_OPTIONS, Options
from jaxserve.runtime.executor import Executor
from jaxserve.runtime.geometry import Geometry, bucket


class SlotWriter:
    def __init__(self, geometry: Geometry, executor: Executor) -> None:
        self._geometry = geometry
        self._executor = executor
        # What the device holds, so that a mask is sent only when it changes.
        all_allowed = b"\xff" * 4 * mask_words(geometry.model.vocab_size)
        self._masks = [bytearray(all_allowed) for _ in range(geometry.max_sequences)]
        self._adapters: dict[int, bytes] = {}  # the digest of each number's adapter

    def admit(self, admissions: list[Admission]) -> None:
        options = np.array([_options(admission) for admission in admissions], np.float64)
        floats, integers = np.split(options, [len(FLOAT_OPTIONS)], axis=1)
        tables = np.zeros((len(admissions), self._geometry.table_width), np.int32)
        for table, admission in zip(tables, admissions, strict=True):
            table[: len(admission.pages)] = admission.pages
        rows = [floats.astype(np.float32).view(np.int32), integers.astype(np.int32), tables]
        if self._geometry.max_loras:
            self._write_adapters(admissions)
            rows.append(np.array([[each.adapter_number] for each in admissions], np.int32))
        if self._geometry.speculation:
            rows.append(np.array([[each.family] for each in admissions], np.int32))
        self._write("write_options", [admission.slot for admission in admissions], np.hstack(rows))

        biases = {a.slot: a.params.logit_bias for a in admissions if a.params.logit_bias}
        if biases:
            listed = np.zeros((len(biases), 2, self._geometry.max_biases), np.int32)
            for (tokens, amounts), bias in zip(listed, biases.values(), strict=True):
                tokens[: len(bias)] = list(bias)
                amounts.view(np.float32)[: len(bias)] = list(bias.values())
            self._write("write_biases", list(biases), listed.reshape(len(biases), -1))

    def set_masks(self, slots: list[int], masks: np.ndarray) -> None:
        """`masks` is as in `Sampling`."""
        changed = [row for row, slot in enumerate(slots) if self._masks[slot] != masks[row].data]
        if not changed:
            return
        banned = np.zeros((len(changed), self._geometry.mask_words), np.uint32)
        for index, row in enumerate(changed):
            self._masks[slots[row]][:] = masks[row].data
            np.invert(masks[row], out=banned[index, : masks.shape[1]])
        self._write("write_banned", [slots[row] for row in changed], banned.view(np.int32))

    def _write_adapters(self, admissions: list[Admission]) -> None:
        for admission in admissions:
            adapter = admission.adapter
            number = admission.adapter_number
            if adapter and self._adapters.get(number) != adapter.digest:
                self._executor.run("write_adapter", 1, adapter.packed, np.array(number, np.int32))
                self._adapters[number] = adapter.digest
                # The memory plan has no room for many adapters on their way in.
                jax.block_until_ready(self._executor.buffers["factors"])

    def _write(self, program: str, slots: list[int], rows: np.ndarray) -> None:
        sizes = self._geometry.write_buckets
        for start in range(0, len(slots), sizes[-1]):
            count = min(sizes[-1], len(slots) - start)
            padded = np.zeros((bucket(sizes, count), 1 + rows.shape[1]), np.int32)
            padded[:, 0] = self._geometry.max_sequences  # past the end: not written
            padded[:count, 0] = slots[start : start + count]
            padded[:count, 1:] = rows[start : start + count]
            self._executor.run(program, len(padded), padded)


def _options(admission: Admission) -> tuple[float, ...]:
    params = admission.params
    penalties = params.repetition_penalty, params.presence_penalty, params.frequency_penalty
    options = dict(
        temperature=params.temperature,
        top_p=params.top_p,
        min_p_depth=-params.temperature * math.log(params.min_p) if params.min_p else math.inf,
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        top_k=params.top_k,
        has_penalties=penalties != (1, 0, 0),
        bias_count=len(params.logit_bias or ()),
        prompt_length=admission.prompt_length,
        logprobs=0 if params.logprobs is None else 1 + (params.logprobs > 0),
        is_beam=admission.is_beam,
        key_high=admission.random_key[0],
        key_low=admission.random_key[1],
    )
    return tuple(options[name] for name in Options._fields)
