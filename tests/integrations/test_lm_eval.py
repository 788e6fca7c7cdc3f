"""Both routes into lm-evaluation-harness, against its own `hf` model."""

import json
import os
import shutil
import subprocess
import sys

import pytest
from pytest import approx

from tests.engines import TIGHT
from tests.server.harness import KEY, Server, as_flags
from tests.tiny import edit_json

CONTEXT = "The largest planet in the solar system is Jupiter. " * 4 + "The capital of France is"
PAIRS = [(CONTEXT, ending) for ending in (" Paris", " Rome", " not known to me")]
PAIRS += [("", "Hello world"), ("one, two, ", "three")]
UNTIL = [(text, {"until": ["w", "\n\n"], "max_gen_toks": 12}) for text in (CONTEXT, "one, two,")]
OPTIONS = dict(TIGHT, devices="cpu")


def ask(model, method, arguments):
    from lm_eval.api.instance import Instance

    return getattr(model, method)([Instance(method, {}, args, 0) for args in arguments])


@pytest.fixture(scope="module")
def folder(tiny_checkpoint):
    return str(tiny_checkpoint)


@pytest.fixture(scope="module")
def reference(folder):
    from lm_eval.api.registry import get_model

    return get_model("hf")(folder, device="cpu", dtype="float32", max_length=127)


@pytest.fixture(scope="module")
def in_process(folder):
    from jaxserve.integrations.lm_eval import JaxserveLM

    model = JaxserveLM(folder, max_length=127, device="cuda:0", batch_size="auto", **OPTIONS)
    with model.llm:
        yield model


@pytest.fixture(scope="module")
def server(folder, tmp_path_factory):
    with (
        Server(tmp_path_factory.mktemp("server"), folder, as_flags(TIGHT)) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("OPENAI_API_KEY", KEY)
        yield server


@pytest.fixture(scope="module")
def over_http(server, folder):
    from lm_eval.api.registry import get_model

    options = dict(model="m", tokenizer=folder, tokenizer_backend="huggingface", batch_size=4)
    return get_model("local-completions")(base_url=f"{server.url}/v1/completions", **options)


@pytest.mark.parametrize("route", ["in_process", "over_http"])
def test_scores_and_generations_equal_those_of_hf(request, route, reference):
    model = request.getfixturevalue(route)
    answers = ask(reference, "generate_until", UNTIL)
    assert ask(model, "generate_until", UNTIL) == answers and any(answers)
    best = reference.model.generate(reference.tok_batch_encode([CONTEXT])[0], max_new_tokens=1)
    *context, token = best[0].tolist()
    for scorer in (reference, model):
        choices = [((CONTEXT, "x"), context, [t]) for t in (token, (token + 1) % 384)]
        assert [greedy for _, greedy in scorer._loglikelihood_tokens(choices)] == [True, False]
    expected = [approx(pair, abs=1e-3) for pair in ask(reference, "loglikelihood", PAIRS)]
    assert ask(model, "loglikelihood", PAIRS) == expected


def test_long_texts_are_cut_as_hf_cuts_them(in_process, reference):
    text = CONTEXT * 5
    assert len(in_process.tok_encode(text)) > 127
    (expected,) = ask(reference, "loglikelihood", [(text, " Paris")])
    assert ask(in_process, "loglikelihood", [(text, " Paris")]) == [approx(expected, abs=1e-3)]
    for method, args in [
        ("loglikelihood_rolling", [(text,), ("Hello",)]),
        ("generate_until", [(text, {"until": [], "max_gen_toks": 5})]),
    ]:
        assert ask(in_process, method, args) == approx(ask(reference, method, args), abs=1e-2)


def test_the_models_full_length_and_a_forced_bos(folder, tmp_path):
    from lm_eval.api.registry import get_model

    from jaxserve.integrations.lm_eval import JaxserveLM

    copy = shutil.copytree(folder, tmp_path / "copy")
    edit_json(copy / "config.json", max_position_embeddings=128)
    edit_json(copy / "tokenizer_config.json", bos_token="<|im_start|>")
    hf = get_model("hf")(str(copy), device="cpu", add_bos_token=True)
    options = dict(devices="cpu", max_num_batched_tokens=1)
    model = JaxserveLM(str(copy), max_length=128, add_bos_token=True, **options)
    with model.llm:
        assert (model.max_length, model.tok_encode("Hello")[0]) == (127, 1)
        for text in ("Hello", "<|im_start|>Hello", ""):
            assert model.tok_encode(text) == hf.tok_encode(text)


def test_choices_share_their_context(in_process):
    in_process.llm.reset_prefix_cache()
    before = in_process.llm.stats().prompt_tokens_computed
    ask(in_process, "loglikelihood", [(CONTEXT * 2, f" {letter}") for letter in "ABCD"])
    computed = in_process.llm.stats().prompt_tokens_computed - before
    assert computed < 2 * len(in_process.tok_encode(CONTEXT * 2))


def test_chat_completions(server, in_process, reference):
    from lm_eval.api.registry import get_model

    model = get_model("local-chat-completions")(
        base_url=f"{server.url}/v1/chat/completions", model="m"
    )
    messages, settings = [{"role": "user", "content": "Hello"}], {"until": [], "max_gen_toks": 8}
    answers = [
        ask(lm, "generate_until", [(lm.apply_chat_template(messages), dict(settings))])
        for lm in (reference, in_process, model)
    ]
    assert answers[0] == answers[1] == answers[2] != [""]


# `python -m jaxserve.integrations.lm_eval`, without reading the harness's thousands of task files.
LAUNCHER = """
import functools, runpy
from lm_eval.tasks import TaskManager

TaskManager.__init__ = functools.partialmethod(TaskManager.__init__, include_defaults=False)
runpy.run_module("jaxserve.integrations.lm_eval", run_name="__main__")
"""


def test_the_launcher_runs_a_task(folder, reference, tmp_path):
    choices = ["Paris", "Rome"]
    (tmp_path / "items.jsonl").write_text(json.dumps(dict(question=CONTEXT, choices=choices)))
    task = dict(
        task="capitals",
        dataset_path="json",
        dataset_kwargs=dict(
            data_files=dict(test=str(tmp_path / "items.jsonl")), cache_dir=str(tmp_path)
        ),
        test_split="test",
        output_type="multiple_choice",
        doc_to_text="question",
        doc_to_choice="choices",
        doc_to_target=0,
    )
    (tmp_path / "capitals.yaml").write_text(json.dumps(task))
    options = ",".join(
        f"{k}={v}" for k, v in dict(pretrained=folder, max_length=127, **OPTIONS).items()
    )
    flags = f"run --model jaxserve --model_args {options} --tasks {tmp_path}/capitals.yaml"
    command = [sys.executable, "-c", LAUNCHER, *flags.split()]
    command += ["--log_samples", "--output_path", tmp_path / "out"]
    subprocess.run(command, check=True, env=os.environ | {"HF_DATASETS_OFFLINE": "1"})
    (samples,) = (tmp_path / "out").rglob("samples*.jsonl")
    scores = [float(score) for score, _ in json.loads(samples.read_text())["filtered_resps"]]
    assert scores == approx([s for s, _ in ask(reference, "loglikelihood", PAIRS[:2])], abs=1e-3)


def test_peft_scores_as_the_hf_model_does_with_it(folder, reference, tmp_path):
    from lm_eval.api.registry import get_model

    from jaxserve.integrations.lm_eval import JaxserveLM
    from tests.trainer.conftest import make_adapter

    make_adapter(folder).save_pretrained(tmp_path)
    theirs = get_model("hf")(folder, peft=str(tmp_path), device="cpu", dtype="float32")
    ours = JaxserveLM(folder, peft=str(tmp_path), **OPTIONS)
    with ours.llm:
        found, expected, base = (
            [score for score, _ in ask(model, "loglikelihood", PAIRS[:3])]
            for model in (ours, theirs, reference)
        )
        with pytest.raises(ValueError, match="call merge_lora"):
            JaxserveLM(ours.llm, peft=tmp_path)
    assert found == approx(expected, abs=1e-3) and found != approx(base, abs=0.1)
    with pytest.raises(ValueError, match="is not a folder"):
        JaxserveLM(folder, peft=tmp_path / "absent", **OPTIONS)


def test_an_adapter_from_the_hub_is_fetched_with_the_engine_s_access(folder, tmp_path, monkeypatch):
    from jaxserve.integrations.lm_eval import JaxserveLM

    calls = []

    def download(name, cache_dir, token, **_):
        calls.append((name, cache_dir, token))
        raise OSError("no such adapter")

    monkeypatch.setattr("huggingface_hub.snapshot_download", download)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(ValueError, match="peft='some/adapter' is not a folder"):
        JaxserveLM(folder, peft="some/adapter", download_dir=tmp_path, hf_token="secret", **OPTIONS)
    assert calls == [("some/adapter", str(tmp_path), "secret")]


def test_a_sleeping_engine_is_woken_and_left_asleep(folder, in_process):
    from jaxserve.errors import EngineAsleepError
    from jaxserve.integrations.lm_eval import JaxserveLM

    llm = in_process.llm
    texts = ask(in_process, "generate_until", UNTIL)
    scores = [score for score, _ in ask(in_process, "loglikelihood", PAIRS)]
    try:
        llm.sleep(level=1)
        assert ask(in_process, "generate_until", UNTIL) == texts and llm.is_sleeping()

        loading = JaxserveLM(llm, weights=lambda: folder, sleep_level=2)
        for _ in range(2):
            found = [score for score, _ in ask(loading, "loglikelihood", PAIRS)]
            assert found == approx(scores, abs=1e-3) and llm.is_sleeping()
        with pytest.raises(EngineAsleepError, match="weights="):
            ask(in_process, "generate_until", UNTIL)
        assert llm.is_sleeping()
    finally:
        llm.wake_up()
        llm.load_weights(folder)
