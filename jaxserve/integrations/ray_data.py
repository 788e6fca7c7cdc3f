"""Ray Data stages that generate and score, each replica with an engine of its own.

Ray hands out the batches. If a replica dies, Ray starts another and runs its batches again.
"""

from __future__ import annotations

import os
from typing import Any, TypeAlias

import pyarrow as pa
import ray

from jaxserve.integrations.ray_cluster import connect, place_replicas
from jaxserve.llm import LLM
from jaxserve.sampling_params import SamplingParams

__all__ = ["connect", "generate", "score"]

Rows: TypeAlias = ray.data.Dataset | list[dict[str, Any]]
_IDS = pa.list_(pa.int32())
_LOGPROBS = pa.list_(pa.float32())


def generate(
    rows: Rows,
    model: str | os.PathLike[str],
    sampling_params: SamplingParams | None = None,
    *,
    replicas: int | None = None,
    batch_size: int = 1024,
    address: str | None = None,
    **options: Any,
) -> ray.data.Dataset:
    """Completes the column `messages`, `prompt_token_ids` or `prompt`. `options` are `LLM`'s.

    Adds `generated_text`, `generated_token_ids`, `finish_reason` and, with `logprobs=0`,
    `generated_logprobs`. Each holds a list with an entry for each of the `n` samples.
    """
    params = sampling_params
    if params:
        if not isinstance(params, SamplingParams):
            raise ValueError(f"sampling_params must be one SamplingParams, not {params!r}")
        if params.logprobs or params.prompt_logprobs is not None:
            raise ValueError(
                "a dataset takes the logprobs of sampled tokens only: let logprobs be 0 or None, "
                "and use score in place of prompt_logprobs"
            )
    return _stage(_Generator, rows, model, options, replicas, batch_size, address, params)


def score(
    rows: Rows,
    model: str | os.PathLike[str],
    *,
    replicas: int | None = None,
    batch_size: int = 1024,
    address: str | None = None,
    **options: Any,
) -> ray.data.Dataset:
    """Scores the column `continuation` after `context`, as `LLM.score_continuations` does.

    Adds `logprob`, `token_logprobs` and `is_greedy`.
    """
    return _stage(_Scorer, rows, model, options, replicas, batch_size, address)


def _stage(
    replica: type,
    rows: Rows,
    model: str | os.PathLike[str],
    options: dict[str, Any],
    replicas: int | None,
    batch_size: int,
    address: str | None,
    *arguments: Any,
) -> ray.data.Dataset:
    if type(batch_size) is not int or batch_size < 1:
        raise ValueError(f"batch_size must be an integer from 1, not {batch_size!r}")
    if not isinstance(rows, ray.data.Dataset | list):
        raise ValueError(
            f"rows must be a Ray Dataset or a list of dicts, not {type(rows).__name__}"
        )
    count, resources = place_replicas(os.fspath(model), options, replicas, address)
    dataset = ray.data.from_items(rows) if isinstance(rows, list) else rows
    # A block goes to one replica, so a dataset of one large block would leave the others idle.
    return dataset.repartition(target_num_rows_per_block=batch_size).map_batches(
        replica,
        fn_constructor_args=(os.fspath(model), options, *arguments),
        compute=ray.data.ActorPoolStrategy(size=count),
        batch_size=batch_size,
        batch_format="pyarrow",
        **resources,  # type: ignore[arg-type]
    )


class _Generator:
    def __init__(self, model: str, options: dict[str, Any], params: SamplingParams | None) -> None:
        self.llm = LLM(model, **options)
        self.params = params

    def __call__(self, batch: pa.Table) -> pa.Table:
        name = _first_column(batch, "messages", "prompt_token_ids", "prompt")
        if name == "messages":
            outputs = self.llm.chat(_values(batch, name), self.params, use_tqdm=False)
        else:
            keys = {name, "multi_modal_data"}.intersection(batch.column_names)
            prompts = _without_nulls(batch.select(list(keys)).to_pylist())
            outputs = self.llm.generate(prompts, self.params, use_tqdm=False)

        def column(read: Any, kind: pa.DataType) -> pa.Array:
            return pa.array([list(map(read, output.outputs)) for output in outputs], pa.list_(kind))

        added = {
            "generated_text": column(lambda sample: sample.text, pa.string()),
            "generated_token_ids": column(lambda sample: sample.token_ids, _IDS),
            "finish_reason": column(lambda sample: sample.finish_reason, pa.string()),
        }
        if self.params and self.params.logprobs is not None:
            added["generated_logprobs"] = column(lambda sample: sample.logprobs.values, _LOGPROBS)
        return _extended(batch, added)


class _Scorer:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        self.llm = LLM(model, **options)

    def __call__(self, batch: pa.Table) -> pa.Table:
        pairs = _values(batch, "context"), _values(batch, "continuation")
        scores = self.llm.score_continuations(*pairs, use_tqdm=False)
        added = {
            "logprob": pa.array([each.logprob for each in scores], pa.float64()),
            "token_logprobs": pa.array([each.logprobs for each in scores], _LOGPROBS),
            "is_greedy": pa.array([each.is_greedy for each in scores], pa.bool_()),
        }
        return _extended(batch, added)


def _first_column(batch: pa.Table, *names: str) -> str:
    for name in names:
        if name in batch.column_names:
            return name
    raise ValueError(f"the rows need a column {' or '.join(names)}; they have {batch.column_names}")


def _values(batch: pa.Table, name: str) -> list[Any]:
    return _without_nulls(batch[_first_column(batch, name)].to_pylist())


def _without_nulls(value: Any) -> Any:
    """Arrow gives every dict in a column the same keys, and None for those that it lacked."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    is_nested = isinstance(value, list) and value and isinstance(value[0], dict | list)
    return [_without_nulls(item) for item in value] if is_nested else value


def _extended(batch: pa.Table, added: dict[str, pa.Array]) -> pa.Table:
    for name, column in added.items():
        if name in batch.column_names:
            raise ValueError(f"the rows have a column {name} already; rename or drop it")
        batch = batch.append_column(name, column)
    return batch
