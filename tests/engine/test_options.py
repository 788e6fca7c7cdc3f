"""The engine's options and a checkpoint's own settings are honoured, or refused by name."""

import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
from tokenizers import Tokenizer, processors

from jaxserve import LLM, SamplingParams
from tests.engines import TIGHT, id_prompt
from tests.tiny import edit_json, make_checkpoint

SMALL = dict(TIGHT, devices="cpu")
# One program of each kind, for an engine that can share none with the others.
SINGLE = dict(SMALL, max_num_batched_tokens=1)
HELLO = [{"role": "user", "content": "Hello"}]
ONE = SamplingParams(max_tokens=1)


@pytest.fixture
def copy(tiny_checkpoint, tmp_path):
    return shutil.copytree(tiny_checkpoint, tmp_path / "copy")


@pytest.mark.parametrize(
    "options, named",
    [
        (dict(max_model_length=5), "max_model_length is not an option.*max_model_len"),
        (dict(quantization="awq"), "quantization"),
        (dict(dtype="int8"), "dtype"),
        (dict(load_format="pickle"), "load_format"),
        (dict(block_size=7), "block_size"),
        (dict(max_model_len=2049), "2049"),
        (dict(max_num_seqs=0), "max_num_seqs"),
        (dict(max_num_batched_tokens=1.5), "max_num_batched_tokens"),
        (dict(gpu_memory_utilization=1.1), "gpu_memory_utilization"),
        (dict(gpu_memory_utilization=True), "gpu_memory_utilization"),
        (dict(kv_cache_memory_bytes=2**20), "kv_cache_memory_bytes or num_gpu_blocks_override"),
        (dict(enable_prefix_caching="no"), "enable_prefix_caching"),
        (dict(logprobs_mode="raw_logits"), "logprobs_mode"),
        (dict(devices=[0, 0]), "devices"),
        (dict(devices=[[0]]), "devices"),
        (dict(devices=np.arange(2)), "devices"),
        (dict(devices=[99]), "devices"),
        (dict(revision="v1"), "revision"),
        (dict(attention_kernel="hopper"), "hopper"),
        (dict(max_model_len=193), "192 tokens, fewer than max_model_len=193"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_option_is_refused_by_name(tiny_checkpoint, options, named):
    with pytest.raises(ValueError, match=named):
        LLM(tiny_checkpoint, **SMALL | options)


def test_vllms_idle_options_are_accepted_and_the_log_says_what_runs(tiny_checkpoint, caplog):
    idle = dict(enforce_eager=True, swap_space=0, disable_log_stats=True, trust_remote_code=True)
    with caplog.at_level("INFO", "jaxserve"):
        LLM(tiny_checkpoint, dtype=np.float16, **SMALL, **idle).close()
    assert all(word in caplog.text for word in ("the CPU", "float16", "xla attention"))


def test_max_logprobs_moves_the_limit(tiny_checkpoint):
    llm = LLM(tiny_checkpoint, max_logprobs=1000, **SINGLE)
    params = SamplingParams(max_tokens=1, logprobs=384, prompt_logprobs=384)
    (output,) = llm.generate(id_prompt(2), params)
    for entry in (output.prompt_logprobs[1], output.outputs[0].logprobs[0]):
        assert sum(np.exp(each.logprob) for each in entry.values()) == pytest.approx(1, abs=1e-4)


def test_ids_alone_need_neither_tokenizer_nor_weights(tiny_checkpoint, tmp_path):
    shutil.copy(tiny_checkpoint / "config.json", tmp_path)
    llm = LLM(tmp_path, load_format="dummy", skip_tokenizer_init=True, **SMALL)
    (sample,) = llm.generate(id_prompt(2), SamplingParams(max_tokens=1, logprobs=0))[0].outputs
    assert sample.text == "" and -20 < sample.cumulative_logprob < 0
    for prompt, options in [("a", {}), (id_prompt(2), dict(stop="a"))]:
        with pytest.raises(ValueError, match="skip_tokenizer_init"):
            llm.generate(prompt, SamplingParams(**options))


def test_a_tokenizer_that_adds_bos_adds_it_once_and_only_to_text(tiny_checkpoint, copy, tight_llm):
    tokenizer = Tokenizer.from_file(str(copy / "tokenizer.json"))
    bos = [("<|im_start|>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<|im_start|> $A", None, bos)
    tokenizer.save(str(copy / "tokenizer.json"))
    llm = LLM(tiny_checkpoint, tokenizer=copy, **SMALL)

    def ids(engine):
        outputs = engine.chat(HELLO, ONE) + engine.generate(["Hello", id_prompt(2)], ONE)
        return [output.prompt_token_ids for output in outputs]

    chat, text, given = ids(tight_llm)
    assert ids(llm) == [chat, [1, *text], given]
    params = SamplingParams(allowed_token_ids=[63, 65], logit_bias={63: 99}, bad_words=["XX"])
    assert llm.generate("a", params)[0].outputs[0].text == "XZ" * 8


def test_chat_options_reach_the_template(tight_llm):
    def prompts(messages=HELLO, **options):
        return [output.prompt for output in tight_llm.chat(messages, ONE, **options)]

    turn = "<|im_start|>user\nHello<|im_end|>\n"
    assert prompts([HELLO, HELLO * 2]) == [turn * n + "<|im_start|>assistant\n" for n in (1, 2)]
    assert prompts(add_generation_prompt=False) == [turn]
    open_ended = dict(add_generation_prompt=False, continue_final_message=True)
    assert prompts(**open_ended) == ["<|im_start|>user\nHello"]
    tool = {"type": "function", "function": {"name": "add"}}
    template = dict(chat_template="{{ tools[0].function.name }} {{ mood }}", tools=[tool])
    assert prompts(**template, chat_template_kwargs={"mood": "calmly"}) == ["add calmly"]


def test_the_checkpoints_sampling_defaults_apply_only_without_params(copy):
    edit_json(copy / "generation_config.json", do_sample=True, top_k=1, top_p=0.001)
    llm, prompts = LLM(copy, **SMALL), [id_prompt(2)] * 4

    def distinct(params):
        return len({tuple(out.outputs[0].token_ids) for out in llm.generate(prompts, params)})

    assert llm.get_default_sampling_params().top_k == 1
    assert distinct(None) == 1 and distinct(SamplingParams(ignore_eos=True)) == 4


def test_every_eos_id_stops_and_ids_beyond_the_tokenizer_have_no_text(tmp_path):
    folder = make_checkpoint(tmp_path, vocab_size=400, eos_token_id=50)
    edit_json(folder / "generation_config.json", eos_token_id=[60, 70])
    tokens = (2, 50, 60, 70, 399)
    params = [SamplingParams(max_tokens=2, logit_bias={token: 99}) for token in tokens]
    outputs = LLM(folder, **SINGLE).generate(["a"] * len(tokens), params)
    samples = [output.outputs[0] for output in outputs]
    assert [sample.token_ids for sample in samples] == [[2], [50], [60], [70], [399, 399]]
    assert all(sample.text == "" for sample in samples)


def test_importing_starts_no_back_end_and_loads_no_heavy_library():
    script = """
import json, sys
import jaxserve
light = sorted(sys.modules)
from jaxserve import *
import jax
jax.config.update("jax_num_cpu_devices", 3)  # refused once a back end has started
print(json.dumps([light, sorted(sys.modules), jax.device_count("cpu")]))
"""
    output = subprocess.check_output([sys.executable, "-c", script])
    light, everything, devices = json.loads(output)
    assert "jax" not in light and devices == 3
    assert not {"torch", "fastapi", "pydantic", "llguidance", "orbax.checkpoint"} & {*everything}
