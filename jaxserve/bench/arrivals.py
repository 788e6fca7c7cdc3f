"""Workloads whose requests arrive while the engine runs, through `LLM.llm_engine`."""

from __future__ import annotations

import time
from collections import deque

import numpy as np

from jaxserve.bench.workloads import GRPO, Outcome, Run, Workload
from jaxserve.sampling_params import RequestOutputKind

TURNS = 5
STREAMS = 240
STREAMS_PER_SECOND = 24


def agent(run: Run) -> Outcome:
    """32 tasks, tried 8 times each. After each turn a tool answers, and the next turn begins."""
    engine = run.llm.llm_engine
    tasks = [run.ids(512) for _ in range(32)]
    transcripts = [list(task) for task in tasks for _ in range(8)]
    shape = (len(transcripts), TURNS)
    reply_lengths = np.random.default_rng(0).integers(32, 161, shape).tolist()
    tool_lengths = np.random.default_rng(0).integers(64, 257, shape).tolist()
    # Made beforehand, so that the loop below times little but the engine.
    tool_answers = [[run.ids(length) for length in row[:-1]] for row in tool_lengths]
    turns_taken = [0] * len(transcripts)

    def begin_turn(episode: int) -> None:
        length = reply_lengths[episode][turns_taken[episode]]
        params = run.exactly(length, output_kind=RequestOutputKind.FINAL_ONLY, **GRPO)
        engine.add_request(str(episode), {"prompt_token_ids": transcripts[episode]}, params)

    for episode in range(len(transcripts)):
        begin_turn(episode)
    tokens = 0
    while engine.has_unfinished_requests():
        for output in engine.step():
            episode = int(output.request_id)
            reply = output.outputs[0].token_ids
            tokens += len(reply)
            turn = turns_taken[episode]
            turns_taken[episode] += 1
            if turn + 1 < TURNS:
                transcripts[episode] += reply + tool_answers[episode][turn]
                begin_turn(episode)
    return Outcome(tokens)


def serve(run: Run) -> Outcome:
    """Streams that arrive as a Poisson process. A wait counts from when the request was due."""
    engine = run.llm.llm_engine
    prompts = run.prompts(run.length(STREAMS), 512)
    params = run.exactly(256, temperature=0.7, output_kind=RequestOutputKind.DELTA)
    gaps = np.random.default_rng(0).exponential(1 / STREAMS_PER_SECOND, len(prompts))
    arrivals = (time.perf_counter() + np.cumsum(gaps)).tolist()
    upcoming = deque(range(len(prompts)))
    chunk_times: list[list[float]] = [[] for _ in prompts]
    token_counts = [0] * len(prompts)

    while upcoming or engine.has_unfinished_requests():
        if not engine.has_unfinished_requests():
            time.sleep(max(0.0, arrivals[upcoming[0]] - time.perf_counter()))
        while upcoming and arrivals[upcoming[0]] <= time.perf_counter():
            stream = upcoming.popleft()
            engine.add_request(str(stream), prompts[stream], params)
        outputs = engine.step()
        now = time.perf_counter()
        for output in outputs:
            stream = int(output.request_id)
            chunk_times[stream].append(now)
            token_counts[stream] += len(output.outputs[0].token_ids)

    waits: dict[str, list[float]] = {"first_token": [], "between_chunks": [], "time_per_token": []}
    for arrival, times, count in zip(arrivals, chunk_times, token_counts, strict=True):
        waits["first_token"].append(times[0] - arrival)
        waits["between_chunks"] += np.diff(times).tolist()
        if count > 1:
            waits["time_per_token"].append((times[-1] - times[0]) / (count - 1))
    return Outcome(sum(token_counts), waits)


WORKLOADS = {
    "agent": Workload(agent, longest=512 + TURNS * 160 + (TURNS - 1) * 256),
    "serve": Workload(serve, longest=768),
}
