"""jaxserve as a model of lm-evaluation-harness, in the same process.

The harness discovers no plug-ins, so this module is also its launcher:

    python -m jaxserve.integrations.lm_eval run --model jaxserve --model_args pretrained=MODEL ...
"""

from __future__ import annotations

import dataclasses
from typing import Any

from jaxserve.errors import EngineError
from jaxserve.llm import LLM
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


@register_model("jaxserve")
class JaxserveLM(TemplateLM):
    """`pretrained` is a model's name or folder, or an `LLM`. Other options go to `LLM`.

    Texts are tokenized and cut as the harness's own `hf` model does it, so scores agree with that.
    """

    def __init__(
        self,
        pretrained: str | LLM,
        max_length: int | None = None,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        think_end_token: str | None = None,
        enable_thinking: bool | None = None,
        batch_size: int | str | None = None,  # no effect: the engine does its own batching
        max_batch_size: int | None = None,
        device: str | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        if isinstance(pretrained, LLM):
            if options:
                raise ValueError(f"{', '.join(options)} cannot be set on an LLM that already runs")
            self.llm = pretrained
        else:
            if max_length and "max_model_len" not in options:
                # One more for the token to score, unless the model has no position for it.
                limit = Checkpoint.open(pretrained, options.get("revision")).config.max_length
                options["max_model_len"] = max_length + 1 if max_length < limit else max_length
            self.llm = LLM(pretrained, **_devices(device) | options)
        # A window of the harness is the model's input, and the token to score comes after it.
        self.max_length = min(max_length or self.llm.max_model_len, self.llm.max_model_len - 1)
        self.max_gen_toks = max_gen_toks
        self.add_bos_token = add_bos_token
        self.think_end_token = think_end_token
        self.variables = {} if enable_thinking is None else {"enable_thinking": enable_thinking}
        self.tokenizer: Any = self.llm.get_tokenizer()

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
        ids = self.tokenizer.encode(string, add_special_tokens=add_special_tokens)
        bos = self.tokenizer.bos_token_id
        if add_special_tokens and self.add_bos_token and bos is not None and ids[:1] != [bos]:
            return [bos, *ids]  # this tokenizer adds none unless it is told to
        return ids

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.tokenizer.apply_chat_template(
            chat_history,
            tokenize=False,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
            **self.variables,
        )

    def _loglikelihood_tokens(
        self,
        requests: list[tuple[Any, list[int], list[int]]],
        disable_tqdm: bool = False,
        **kwargs: Any,
    ) -> list[tuple[float, bool]]:
        contexts = []
        endings = []
        for _, context, ending in requests:
            room = self.max_length + 1 - len(ending)
            if room < 1:
                raise ValueError(f"a continuation of {len(ending)} tokens exceeds max_length")
            contexts.append(context[-room:])
            endings.append(ending)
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
        prompts: list[Any] = [{"prompt_token_ids": ids} for ids, _, _ in jobs]
        outputs = self.llm.generate(prompts, [job[1] for job in jobs], use_tqdm=not disable_tqdm)
        answers = []
        for request, (_, _, until), output in zip(requests, jobs, outputs, strict=True):
            sample = output.outputs[0]
            if sample.finish_reason == "error":
                raise EngineError(f"a generation failed: {sample.stop_reason}")
            answers.append(postprocess_generated_text(sample.text, until, self.think_end_token))
            self.cache_hook.add_partial("generate_until", request.args, answers[-1])
        return answers

    def _job(
        self, context: str, settings: dict[str, Any]
    ) -> tuple[list[int], SamplingParams, list[str]]:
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
        if max_tokens >= self.max_length:
            raise ValueError(
                f"max_gen_toks={max_tokens} leaves no room in {self.max_length} tokens"
            )
        # A stop string counts only after the reasoning, which the engine cannot tell apart.
        options.setdefault("stop", None if self.think_end_token else until)
        ids = self.tok_encode(context)[max_tokens - self.max_length :] or [self.prefix_token_id]
        return ids, SamplingParams(max_tokens=max_tokens, **options), until


def _devices(device: str | None) -> dict[str, Any]:
    """The harness says "cuda:0" unless told otherwise, also on a machine without a GPU."""
    if device in (None, "cuda", "cuda:0"):
        return {}
    return {"devices": [int(device[5:])] if str(device).startswith("cuda:") else device}


if __name__ == "__main__":
    from lm_eval.__main__ import cli_evaluate

    cli_evaluate()
