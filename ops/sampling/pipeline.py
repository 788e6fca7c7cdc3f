"""The one way from logits to tokens: constrain, filter, draw, report.

Every option is data, so one compiled program serves any mix of requests. A stage that no row needs
is skipped on the device, and the costly search runs only on the rows that need it.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxserve.logprobs import table_width
from jaxserve.ops.sampling import constraints, filters
from jaxserve.ops.sampling.control import compute_if, update_if
from jaxserve.ops.sampling.draw import draw
from jaxserve.ops.sampling.logits import Logits
from jaxserve.ops.sampling.logprobs import beam_candidates, logprob_table
from jaxserve.ops.sampling.survivors import Survivors, survivors


class Options(NamedTuple):
    """How each row is sampled. Every field is [rows]. Zeros are a greedy row that asks nothing."""

    temperature: Array  # 0 is greedy
    top_p: Array
    min_p_depth: Array  # see `filters`
    repetition_penalty: Array
    presence_penalty: Array
    frequency_penalty: Array
    top_k: Array  # 0 is off
    has_penalties: Array
    bias_count: Array
    prompt_length: Array
    logprobs: Array  # 0 for none, 1 for the drawn token's, 2 for its alternatives' too
    is_beam: Array
    key_high: Array  # the two halves of the random key
    key_low: Array


FLOAT_OPTIONS = Options._fields[:6]


class Sampled(NamedTuple):
    tokens: Array  # [rows]; negative where the draw failed
    logprobs: Array  # [rows, width], a logprob table
    candidates: Array  # [rows, SHORTLIST, 2], as `beam_candidates` gives them
    survivors: Survivors | None  # of the rows that have a top-k


def constrain(
    raw: Logits,
    options: Options,
    positions: Array,  # [rows]: of the tokens to be drawn
    banned: Array,  # [rows, words]: a bit for each token
    read_biases: Callable[[], tuple[Array, Array]],  # tokens and amounts, [rows, biases]
    read_history: Callable[[], Array],  # [rows, positions]: the prompt, then the output
) -> Logits:
    """Masks, then biases, then penalties. The last two read their large inputs only if needed."""

    def bias_and_penalize(logits: Logits) -> Logits:
        values = constraints.add_biases(logits.flat, *read_biases(), options.bias_count)
        values = constraints.penalize(
            values,
            read_history(),
            options.prompt_length,
            jnp.where(options.has_penalties > 0, positions, 0),
            options.repetition_penalty,
            options.presence_penalty,
            options.frequency_penalty,
        )
        return Logits.of(values)

    logits = Logits.of(constraints.ban(raw.flat, banned))
    is_needed = (options.has_penalties + options.bias_count).any()
    return update_if(is_needed, bias_and_penalize, logits)


def sample(
    raw: Logits,
    logits: Logits,  # as `constrain` left them
    options: Options,
    positions: Array,
    logprobs_mode: str,
    max_logprobs: int,
    lists_survivors: bool = False,
    exact: bool = False,  # as in `Backend`
) -> Sampled:
    # Greedy rows are not filtered, and report their logprobs at temperature 1.
    greedy = options.temperature == 0
    temperature = jnp.where(greedy, 1, options.temperature)
    top_k = jnp.where(greedy, 0, options.top_k)
    top_p = jnp.where(greedy, 1, options.top_p)

    cutoff, shortlist = filters.apply(logits, temperature, top_k, top_p, options.is_beam > 0, exact)
    cutoff = jnp.where(greedy, jnp.inf, jnp.minimum(cutoff, options.min_p_depth))
    keys = jnp.stack([options.key_high, options.key_low], axis=1).view(jnp.uint32)
    tokens = draw(logits, cutoff, temperature, greedy, keys, positions, exact)

    by_mode: dict[str, Callable[..., Array]] = {
        "raw_logprobs": partial(logprob_table, raw, tokens),
        "temperature_logprobs": partial(logprob_table, raw, tokens, temperature=temperature),
        "processed_logprobs": partial(
            logprob_table, logits, tokens, cutoff=cutoff, temperature=temperature
        ),
    }
    blank = jnp.zeros((len(tokens), table_width(max_logprobs)), jnp.int32)
    no_candidates = jnp.zeros((*shortlist.ids.shape, 2), jnp.int32)
    level = options.logprobs.max()
    has_beams = options.is_beam.any()

    def table(top: int) -> Array:
        return lax.dynamic_update_slice(blank, by_mode[logprobs_mode](top, exact=exact), (0, 0))

    def reports() -> tuple[Array, Array]:
        return update_if((level == 2) | has_beams, rarer_reports, (table(0), no_candidates))

    def rarer_reports(so_far: tuple[Array, Array]) -> tuple[Array, Array]:
        logprobs = compute_if(level == 2, partial(table, max_logprobs), so_far[0])
        candidates = partial(beam_candidates, raw, *shortlist, exact)
        return logprobs, compute_if(has_beams, candidates, no_candidates)

    reported = compute_if((level > 0) | has_beams, reports, (blank, no_candidates))
    kept = survivors(logits, cutoff, shortlist, top_k > 0) if lists_survivors else None
    return Sampled(tokens, *reported, kept)
