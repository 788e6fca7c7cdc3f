"""TRL's own trainers with `use_vllm=True`, where vLLM is not installed."""

import numpy as np
import pytest
import torch
import transformers

from jaxserve.errors import EngineError
from tests.chats import trl_template
from tests.engines import ROOMY
from tests.server.harness import KEY, Server, as_flags
from tests.tiny import make_checkpoint

QUESTIONS = ["Hello world!", "The capital of France is", "one, two, three", "What is this?"]
FILTERS = dict(temperature=0.7, top_k=20, top_p=0.9)
STEPS = 2


@pytest.fixture(autouse=True)
def restore_trl(monkeypatch):
    from trl.trainer import distillation_trainer, grpo_trainer, rloo_trainer

    for module in (distillation_trainer, grpo_trainer, rloo_trainer):
        for name in vars(module).keys() & {"VLLMGeneration", "is_vllm_available"}:
            monkeypatch.setattr(module, name, getattr(module, name))


@pytest.fixture(scope="module")
def seeing(tmp_path_factory):
    return make_checkpoint(tmp_path_factory.mktemp("seeing"), "qwen2_vl")


def build(kind, folder, output, options=ROOMY, extra=None, prompts=QUESTIONS, **settings):
    import trl
    from datasets import Dataset

    from jaxserve.integrations.trl import use_jaxserve

    use_jaxserve(**options)
    arguments = dict(processing_class=transformers.AutoTokenizer.from_pretrained(folder))
    settings = dict(max_completion_length=8, per_device_train_batch_size=8) | settings
    if kind != "Distillation":
        settings["num_generations"] = 4
        arguments["reward_funcs"] = lambda completion_ids, **_: [
            sum(ids) / 1000 for ids in completion_ids
        ]
    config = getattr(trl, f"{kind}Config")(
        str(output),
        use_vllm=True,
        use_cpu=True,
        bf16=False,
        max_steps=STEPS,
        learning_rate=1e-2,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    sees = "vision_config" in (folder / "config.json").read_text()
    auto = transformers.AutoModelForImageTextToText if sees else transformers.AutoModelForCausalLM
    return getattr(trl, f"{kind}Trainer")(
        auto.from_pretrained(folder, dtype=torch.float32),
        args=config,
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        **arguments | (extra or {}),
    )


def scored(model, prompt, completion, temperature=1.0, mask=None, **inputs):
    with torch.no_grad():
        logits = model(torch.tensor([prompt + completion]), **inputs).logits
    logits = logits[0, len(prompt) - 1 : -1] / temperature
    for row, ids in zip(logits, mask or [], strict=False):
        row[~torch.isin(torch.arange(len(row)), torch.tensor(ids))] = -torch.inf
    logprobs = logits.log_softmax(-1)
    return logprobs[range(len(completion)), completion].numpy()


def train_checked(trainer):
    """Checks the engine's logprobs against the model as it is at each step."""
    generation = trainer.vllm_generation
    sample = generation._sample
    probes = {}

    def checked(prompts):
        samples = sample(prompts)
        for prompt, found in zip(prompts, samples, strict=True):
            ids = prompt["prompt_token_ids"]
            expected = scored(
                trainer.model, ids, found.token_ids, trainer.temperature, found.sampling_mask
            )
            np.testing.assert_allclose(found.logprobs, expected, atol=1e-3)
        probes[trainer.state.global_step] = scored(trainer.model, [9], [10, 11, 12])
        return samples

    generation._sample = checked
    trainer.train()
    del generation._sample
    # The weights moved by far more than the tolerance, so stale ones would have shown.
    assert len(probes) == STEPS and np.abs(probes[1] - probes[0]).max() > 0.02
    return trainer.state.log_history[:STEPS]


def assert_ratio_is_one(logs):
    for log in logs:
        assert log["sampling/sampling_logp_difference/max"] < 1e-3
        assert log["sampling/importance_sampling_ratio/mean"] == pytest.approx(1, abs=1e-2)
        assert log["grad_norm"] > 1e-3


def test_grpo_colocated_with_lora_sleep_and_filters(old, tmp_path):
    from peft import LoraConfig

    extra = dict(peft_config=LoraConfig(r=4, target_modules="all-linear"))
    trainer = build("GRPO", old, tmp_path, extra=extra, vllm_enable_sleep_mode=True, **FILTERS)
    with trainer.vllm_generation.engine as llm:
        assert_ratio_is_one(train_checked(trainer))
        assert llm.is_sleeping() and llm.stats().generated_tokens > 64
        *_, masks = trainer.vllm_generation.generate([[9]], None, 1)
        assert 1 <= len(masks[0][0]) <= FILTERS["top_k"]


@pytest.mark.wide
def test_grpo_calls_tools(old, tmp_path):
    asked = []

    def double(a: int) -> int:
        """Doubles.

        Args:
            a: A number.
        """
        asked.append(a)
        return 2 * a

    tokenizer = transformers.AutoTokenizer.from_pretrained(old)
    tokenizer.chat_template = trl_template("qwen3")
    trainer = build(
        "GRPO",
        old,
        tmp_path,
        extra=dict(tools=[double], processing_class=tokenizer),
        prompts=[[{"role": "user", "content": question}] for question in QUESTIONS],
        # A random model calls a tool only if it has no choice.
        vllm_structured_outputs_regex=(
            r'<tool_call>\n\{"name": "double", "arguments": \{"a": [1-9]\}\}\n</tool_call>'
        ),
        top_k=20,
        max_tool_calling_iterations=1,
        max_completion_length=300,
        per_device_train_batch_size=4,
    )
    with trainer.vllm_generation.engine:
        assert_ratio_is_one(train_checked(trainer))
    assert len(asked) == 4 * STEPS


@pytest.mark.parametrize("kind", ["RLOO", "Distillation"])
def test_other_trainers_sample_from_their_latest_weights(kind, old, new, tmp_path):
    extra = {}
    if kind == "Distillation":
        extra["teacher_model"] = transformers.AutoModelForCausalLM.from_pretrained(new)
    trainer = build(kind, old, tmp_path, extra=extra, per_device_train_batch_size=4)
    generation = trainer.vllm_generation
    generation._params.logprobs = 0  # These trainers ask for none.
    with generation.engine:
        train_checked(trainer)


def test_what_cannot_be_honoured_is_refused(old, tmp_path):
    with pytest.raises(ValueError, match="cannot take best_of, seed"):
        build("GRPO", old, tmp_path, generation_kwargs=dict(seed=1, best_of=2))
    with pytest.raises(ValueError, match="give block_size"):
        build("GRPO", old, tmp_path, vllm_mode="server")


def test_the_client_takes_a_reply_that_has_routed_experts(monkeypatch):
    from jaxserve.integrations.trl.client import Client, Sample
    from jaxserve.outputs import CompletionOutput
    from jaxserve.server.rollout_routes import _sample

    routed = np.zeros((2, 1, 2), np.int16)
    sent = _sample(CompletionOutput(0, "", [5, 6], None, None, "length", routed_experts=routed))
    assert "routed_experts" in sent
    monkeypatch.setattr(Client, "_call", lambda *_, **__: {"samples": [sent]})
    samples = Client("unused", timeout=0).sample([{"prompt_token_ids": [9]}], {})
    assert samples == [Sample([5, 6], [])]


@pytest.mark.wide
def test_grpo_against_a_server(seeing, tmp_path, monkeypatch):
    from jaxserve.integrations.trl import client
    from tests.vision.reference import IMAGE, noise, prompt_with, qwen_inputs

    monkeypatch.setattr(client, "_PART_BYTES", 200_000)
    flags = f"{as_flags(ROOMY)} --enable-rl-routes --logprobs-mode temperature_logprobs"
    with Server(tmp_path, seeing, flags) as server:
        settings = dict(options={}, vllm_mode="server", vllm_server_base_url=server.url, **FILTERS)
        with pytest.raises(EngineError, match="JAXSERVE_API_KEY"):
            build("GRPO", seeing, tmp_path, **settings)
        monkeypatch.setenv("JAXSERVE_API_KEY", KEY)
        trainer = build("GRPO", seeing, tmp_path, **settings)
        assert_ratio_is_one(train_checked(trainer))
        reply = server.ok("/rollouts", prompt=[9])
        assert reply["weight_version"] > STEPS, "an update took several parts"
        for refused in (dict(stream=True), dict(images=["file:///picture.png"]), dict(n=0)):
            assert server.ask("/rollouts", dict(prompt=[9], **refused))[0] == 400

        # TRL's own processor needs torchvision, so images go to the generation object directly.
        generation = trainer.vllm_generation
        generation.sync_weights()
        images = [[noise(112, 56, seed)] for seed in range(2)]
        prompt, _ = qwen_inputs(seeing, prompt_with(IMAGE), images[0])
        _, completions, logprobs, *_ = generation.generate([prompt] * 2, images, 1)
        for image, completion, found in zip(images, completions, logprobs, strict=True):
            _, inputs = qwen_inputs(seeing, prompt_with(IMAGE), image)
            inputs["mm_token_type_ids"] = (torch.tensor([prompt + completion]) == IMAGE).long()
            expected = scored(trainer.model, prompt, completion, FILTERS["temperature"], **inputs)
            np.testing.assert_allclose(np.ravel(found), expected, atol=1e-3)

        for mode in ("raw_logprobs", "processed_logprobs"):
            generation._client.info["logprobs_mode"] = mode
            with pytest.raises(ValueError, match="--logprobs-mode temperature_logprobs"):
                generation.get_server_info()
