"""jaxserve as a model of lm-evaluation-harness, in the same process.

The harness discovers no plug-ins, so this module is also its launcher:

    python -m jaxserve.integrations.lm_eval run --model jaxserve --model_args pretrained=MODEL ...
"""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import random
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from jaxserve.config import EngineConfig
from jaxserve.errors import EngineAsleepError, EngineError
from jaxserve.llm import LLM
from jaxserve.models.weights import hub
from jaxserve.models.weights.checkpoint import Checkpoint
from jaxserve.sampling_params import SamplingParams

try:
    from lm_eval.api.instance import Instance
    from lm_eval.api.model import TemplateLM
    from lm_eval.api.registry import register_model
    from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
    from lm_eval.utils import get_rolling_token_windows, make_disjoint_window
except ModuleNotFoundError as error:
    raise ImportError("this needs the eval extra: pip install 'jaxserve[eval]'") from error


log = logging.getLogger("jaxserve")
# The checkpoint's settings that transformers applies, and so the harness's `hf` model.
_CHECKPOINT_SETTINGS = ("repetition_penalty", "top_p", "top_k", "min_p", "min_tokens")


class _Job(NamedTuple):
    prompt: list[int]
    params: SamplingParams
    until: list[str]
    is_cut: bool


@register_model("jaxserve")
class JaxserveLM(TemplateLM):
    """`pretrained` is a model's name or folder, or an `LLM`. Other options go to `LLM`.

    An `LLM` that is asleep is woken for each call, and put back to sleep at `sleep_level`.
    `weights` is a function that returns what `load_weights` takes. It is run for each call too.

    Texts are tokenized and cut as the harness's own `hf` model does it, so scores agree with that.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        think_end_token: str | int | None = None,
        enable_thinking: bool | None = None,
        batch_size: int | str | None = None,  # no effect: the engine does its own batching
        max_batch_size: int | None = None,
        device: str | None = None,
        seed: int | None = 1234,
        chat_template_args: dict[str, Any] | None = None,
        *,
        peft: str | os.PathLike[str] | None = None,
        weights: Callable[[], Any] | None = None,
        sleep_level: int = 1,
        **options: Any,
    ) -> None:
        super().__init__()
        if peft and (weights or isinstance(pretrained, LLM)):
            raise ValueError("peft goes with a model's name alone; on an LLM, call merge_lora")
        if not (weights is None or callable(weights)):
            raise ValueError("weights must be a function, since they are read for each call")
        if sleep_level not in (1, 2):
            raise ValueError(f"sleep_level must be 1 or 2, not {sleep_level!r}")
        self._weights = weights
        self._sleep_level = sleep_level
        self.variables = dict(chat_template_args or {})
        if enable_thinking is not None:
            self.variables["enable_thinking"] = enable_thinking
        if self.variables.get("enable_thinking") and think_end_token is None:
            raise ValueError(
                "enable_thinking needs think_end_token, such as </think>; "
                "without it the reasoning is graded as the answer"
            )
        if isinstance(pretrained, LLM):
            if options:
                raise ValueError(f"{', '.join(options)} cannot be set on an LLM that already runs")
            self.llm = pretrained
        else:
            config = EngineConfig.from_options(pretrained, **options)
            if max_length and "max_model_len" not in options:
                # One more for the token to score, unless the model has no position for it.
                limit = Checkpoint.of(config).config.max_length
                options["max_model_len"] = max_length + 1 if max_length < limit else max_length
            adapter = peft and _adapter_folder(peft, config)
            self.llm = LLM(pretrained, **_devices(device) | options)
            if adapter:
                self.llm.merge_lora(adapter)
        # A window of the harness is the model's input, and the token to score comes after it.
        self.max_length = min(max_length or self.llm.max_model_len, self.llm.max_model_len - 1)
        self.max_gen_toks = max_gen_toks
        self.add_bos_token = add_bos_token
        self.tokenizer: Any = self.llm.get_tokenizer()
        assert self.llm.codec
        self._codec = self.llm.codec
        self._seeds = random.Random(seed)

        if isinstance(think_end_token, int) or str(think_end_token).isdecimal():
            think_end_token = self._codec.token_text(int(str(think_end_token)))
        self.think_end_token = think_end_token

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def tok_encode(
        self, string: str, add_special_tokens: bool | None = None, **kwargs: Any
    ) -> list[int]:
        if add_special_tokens is None:
            has_bos = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not has_bos and self.add_bos_token is not False
        ids = self._codec.encode(string, add_special_tokens)
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and self.add_bos_token and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]  # this tokenizer adds none unless it is told to
        return ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self._codec.render_chat(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            chat_template_kwargs=self.variables,
        )

    def loglikelihood(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        if self.variables.get("enable_thinking"):
            raise ValueError("enable_thinking works only in tasks that generate; turn it off")
        return super().loglikelihood(requests, disable_tqdm=disable_tqdm)

    def _encode_pair(self, context: str, continuation: str) -> tuple[list[int], list[int]]:
        """The harness's own loses or garbles the continuation if a token spans the join."""
        stripped = context.rstrip()
        continuation = context[len(stripped) :] + continuation
        before = self.tok_encode(stripped) or [self.prefix_token_id]
        return before, self._codec.encode_continuation(stripped, continuation)

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[Any, list[int], list[int]]],
        disable_tqdm: bool = False,
        **kwargs: Any,
    ) -> list[tuple[float, bool]]:
        contexts = []
        endings = []
        cut = 0
        for key, context, ending in requests:
            if not ending:
                raise ValueError(f"an empty continuation cannot be scored: {key!r:.200}")
            room = self.max_length + 1 - len(ending)
            if room < 1:
                raise ValueError(f"a continuation of {len(ending)} tokens exceeds max_length")
            contexts.append(context[-room:])
            endings.append(ending)
            cut += len(context) > room
        self._warn_of_cuts(cut, len(requests))
        with self._awake():
            scores = self.llm.score_continuations(contexts, endings, use_tqdm=not disable_tqdm)
        answers = [(score.logprob, score.is_greedy) for score in scores]
        for (key, *_), answer in zip(requests, answers, strict=True):
            if key is not None:
                self.cache_hook.add_partial("loglikelihood", key, answer)
        return answers

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        owners: list[int] = []
        windows: list[Any] = []
        for index, request in enumerate(requests):
            tokens = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(
                tokens, self.prefix_token_id, self.max_length, 1
            ):
                owners.append(index)
                windows.append((None, *make_disjoint_window(window)))
        totals = [0.0] * len(requests)
        scores = self._loglikelihood_tokens(windows, disable_tqdm)
        for index, (logprob, _) in zip(owners, scores, strict=True):
            totals[index] += logprob
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        jobs = [self._job(*request.args) for request in requests]
        self._warn_of_cuts(sum(job.is_cut for job in jobs), len(jobs))
        prompts = [job.prompt for job in jobs]
        with self._awake():
            outputs = self.llm.generate(prompts, [job.params for job in jobs], not disable_tqdm)
        answers = []
        for request, job, output in zip(requests, jobs, outputs, strict=True):
            sample = output.outputs[0]
            if sample.finish_reason == "error":
                raise EngineError(f"a generation failed: {sample.stop_reason}")
            answers.append(postprocess_generated_text(sample.text, job.until, self.think_end_token))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    @contextlib.contextmanager
    def _awake(self) -> Iterator[None]:
        was_sleeping = self.llm.is_sleeping()
        level = self._sleep_level
        try:
            if was_sleeping and "torch" in sys.modules:
                sys.modules["torch"].cuda.empty_cache()
            self.llm.wake_up()
            if self._weights:
                self.llm.load_weights(self._weights())
            yield
        except EngineAsleepError as error:
            level = 2  # There is nothing to keep.
            raise EngineAsleepError(f"{error}; give JaxserveLM weights= to do so") from error
        finally:
            if was_sleeping:
                self.llm.sleep(level)

    def _warn_of_cuts(self, cut: int, total: int) -> None:
        if cut:
            message = "%d of %d contexts lost their start, to fit max_length=%d"
            log.warning(message, cut, total, self.max_length)

    def _job(self, context: str, settings: dict[str, Any]) -> _Job:
        options: dict[str, Any] = dict(normalize_gen_kwargs(settings, self.max_gen_toks))
        until = [text for text in options.pop("until") if text]
        max_tokens = options.pop("max_gen_toks")
        if not options.pop("do_sample"):
            options["temperature"] = 0.0
        if options.get("num_beams") == 1:
            del options["num_beams"]
        unknown = options.keys() - {field.name for field in dataclasses.fields(SamplingParams)}
        if unknown:
            raise ValueError(f"generation_kwargs: jaxserve has no {', '.join(sorted(unknown))}")
        if options.get("n", 1) != 1:
            raise ValueError("generation_kwargs: n must be 1; set the task's repeats instead")
        if max_tokens >= self.max_length:
            raise ValueError(
                f"max_gen_toks={max_tokens} leaves no room in {self.max_length} tokens"
            )
        # A stop string counts only after the reasoning, which the engine cannot tell apart.
        options.setdefault("stop", None if self.think_end_token else until)
        if self.think_end_token:
            token = self._codec.pipeline.token_to_id(str(self.think_end_token))
            options.setdefault("skip_special_tokens", token not in self._codec.special_ids)
        checkpoint = self.llm.get_default_sampling_params()
        for name in _CHECKPOINT_SETTINGS:
            options.setdefault(name, getattr(checkpoint, name))
        options["min_tokens"] = min(options["min_tokens"], max_tokens)
        # Each request has its own seed, so that the repeats of a question differ.
        options.setdefault("seed", self._seeds.getrandbits(63))

        ids = self.tok_encode(context) or [self.prefix_token_id]
        room = self.max_length - max_tokens
        params = SamplingParams(max_tokens=max_tokens, **options)
        return _Job(ids[-room:], params, until, len(ids) > room)


def _adapter_folder(peft: str | os.PathLike[str], config: EngineConfig) -> str | os.PathLike[str]:
    if os.path.exists(peft):
        return peft
    access = hub.Access(config.download_dir, config.hf_token)
    return hub.download(str(peft), None, ["adapter_*"], quiet=True, field="peft", access=access)


def _devices(device: str | None) -> dict[str, Any]:
    """The harness says "cuda:0" unless told otherwise, also on a machine without a GPU."""
    if device in (None, "cuda", "cuda:0"):
        return {}
    return {"devices": [int(device[5:])] if str(device).startswith("cuda:") else device}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
