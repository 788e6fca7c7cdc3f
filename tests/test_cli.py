"""The command line gives what the Python API gives, and fails in one line."""

import dataclasses
import json
import logging
import shutil
import subprocess
import sys

import pytest

from jaxserve import LLM, SamplingParams, __version__
from jaxserve.cli import COMMANDS, main
from jaxserve.config import EngineConfig
from tests.engines import TIGHT
from tests.tiny import make_checkpoint

ENGINE = [
    "--devices=cpu",
    *(f"--{name.replace('_', '-')}={value}" for name, value in TIGHT.items()),
]


@pytest.fixture
def run(capsys):
    def run(*arguments):
        main(list(map(str, arguments)))
        return capsys.readouterr().out

    yield run
    logging.getLogger("jaxserve").setLevel(logging.NOTSET)


@pytest.fixture
def generate(run, tiny_checkpoint):
    return lambda *arguments: run("generate", *arguments, "--model", tiny_checkpoint, *ENGINE)


def test_generate_prints_the_prompt_and_its_completion(generate, tight_llm, caplog):
    (expected,) = tight_llm.generate("Hello", SamplingParams(temperature=0, max_tokens=5))
    printed = generate("Hello", "--temperature=0", "--max-tokens=5")
    assert printed == f"Hello{expected.outputs[0].text}\n" and "on the CPU" in caplog.text


def test_lists_and_json_flags_reach_the_request(generate):
    flags = ["--logit-bias", '{"63": 99}', "--allowed-token-ids", 63, 65, "--bad-words", "XX", "Q"]
    printed = generate("Hello", "--chat", "--n=2", "--max-tokens=4", "--logprobs=0", *flags)
    output = json.loads(printed)
    assert output["prompt"].startswith("<|im_start|>user")
    assert [sample["text"] for sample in output["outputs"]] == ["XZXZ"] * 2
    assert output["outputs"][0]["logprobs"][0]["63"]["logprob"] < 0


def test_json_lists_the_routed_experts(run, tmp_path):
    model = make_checkpoint(tmp_path, "qwen3_moe")
    flags = ["--enable-return-routed-experts", "--json", "--max-tokens=2", "--ignore-eos"]
    output = json.loads(run("generate", "Hello", "--model", model, *ENGINE, *flags))
    routed = output["outputs"][0]["routed_experts"]
    assert len(routed) == len(output["prompt_token_ids"]) + 1


def test_an_error_after_the_first_sample_has_ended_is_reported(generate, monkeypatch):
    real = LLM.generate

    def fail_the_second(*arguments, **options):
        (output,) = real(*arguments, **options)
        output.outputs[1].finish_reason = "error"
        output.outputs[1].stop_reason = "the logits were NaN"
        return [output]

    monkeypatch.setattr(LLM, "generate", fail_the_second)
    with pytest.raises(SystemExit, match="the logits were NaN"):
        generate("Hello", "--n=2", "--max-tokens=1")


@pytest.mark.parametrize(
    "flags, named",
    [
        (["--temperature=-1"], "temperature"),
        (["--dtype=int8"], "dtype"),
        (["--logit-bias", '{"a": 1}'], "logit_bias"),
        (["--structured-outputs", '{"pattern": "a"}'], "structured-outputs"),
        (["--allowed-token-ids=63", "--bad-words=XX", "--max-tokens=2"], "no token"),
    ],
)
def test_a_mistake_is_one_line_that_names_it(generate, flags, named):
    with pytest.raises(SystemExit, match=rf"^jaxserve: .*{named}.*$"):
        generate("Hello", *flags)


@pytest.mark.parametrize("flag, wanted", [("--devices", "cpu, gpu"), ("--logit-bias", "JSON")])
def test_a_malformed_value_is_told_its_form(run, capsys, flag, wanted):
    with pytest.raises(SystemExit, match=r"^2$"):
        run("generate", "Hello", flag, "cuda")
    assert f"{flag}: 'cuda' is not {wanted}" in capsys.readouterr().err


@pytest.mark.parametrize("command", COMMANDS)
def test_every_command_has_help(run, capsys, command):
    with pytest.raises(SystemExit, match=r"^0$"):
        run(command, "--help")
    text = capsys.readouterr().out
    assert f"jaxserve {command}" in text
    for field in (*dataclasses.fields(EngineConfig), *dataclasses.fields(SamplingParams)):
        if command == "generate" and field.name not in ("logits_processors", "output_kind"):
            assert f"--{field.name.replace('_', '-')}" in text


def test_plan_needs_no_weights(run, tiny_checkpoint, tmp_path):
    shutil.copy(tiny_checkpoint / "config.json", tmp_path)
    printed = run("plan", tmp_path, *ENGINE)
    assert "KV pages (12 of 16 tokens)" in printed and "workspace" in printed
    assert "estimated" not in printed


def test_bench_writes_a_figure_for_each_workload(run, tiny_checkpoint, tmp_path):
    flags = ["--shrink=64", "--passes=1", "--out", tmp_path / "figures", "--only=latency,prefill"]
    run("bench", tiny_checkpoint, *ENGINE, *flags)
    figures = [json.loads(line) for line in (tmp_path / "figures").read_text().splitlines()]
    assert [figure["name"] for figure in figures] == ["latency", "prefill"]
    assert all(figure["tokens"] > 0 for figure in figures)


def test_bench_runs_ragged_mixed_and_arriving_work(run, tiny_checkpoint, tmp_path):
    names = ["tail", "mixed", "schema", "agent", "serve"]
    flags = ["--shrink=128", "--passes=1", "--out", tmp_path / "figures", "--only", ",".join(names)]
    printed = run("bench", tiny_checkpoint, *ENGINE, *flags)
    lines = map(json.loads, (tmp_path / "figures").read_text().splitlines())
    figures = {figure["name"]: figure for figure in lines}
    assert list(figures) == names and all(figure["tokens"] > 0 for figure in figures.values())
    assert (figures["agent"]["tokens"], figures["serve"]["tokens"]) == (256 * 5, 2)
    for wait in ("first_token", "between_chunks", "time_per_token"):
        assert figures["serve"][f"{wait}_ms"].keys() == {"p50", "p90", "p99"}
    assert "first token, ms" in printed


def test_bench_says_why_it_skips_a_workload(run, tiny_checkpoint):
    flags = ["--skip-tokenizer-init", "--shrink=16", "--only=schema,tail"]
    printed = run("bench", tiny_checkpoint, *ENGINE, *flags)
    assert "needs a tokenizer" in printed and "needs max_model_len=272" in printed


def test_bench_skips_the_vision_workloads_without_a_tokenizer(run, tmp_path):
    folder = make_checkpoint(tmp_path / "model", "qwen2_vl")
    flags = ["--skip-tokenizer-init", "--shrink=256", "--only=vision_rollout,vision_rollout_text"]
    assert run("bench", folder, *ENGINE, *flags).count("needs a tokenizer") == 2


def test_bench_refuses_a_model_beside_a_url(capsys):
    with pytest.raises(SystemExit) as exit:
        main(["bench", "some/model", "--url", "unused"])
    assert "takes no other" in f"{exit.value.code}{capsys.readouterr().err}"


def test_the_package_runs_as_a_module():
    printed = subprocess.check_output([sys.executable, "-m", "jaxserve", "--version"], text=True)
    assert printed == f"{__version__}\n"
