import types

import numpy as np
import pytest
import torch
import transformers

from jaxserve import LLM
from tests.engines import ROOMY
from tests.tiny import make_checkpoint
from tests.trainer.conftest import make_adapter

pytestmark = pytest.mark.filterwarnings("ignore:You are using 'rollout_func'")
QUESTIONS = ["Hello world!", "The capital of France is", "one, two, three", "What is this?"]


def build_trainer(folder, output, rollouts, prompts=QUESTIONS, peft_config=None, **settings):
    from datasets import Dataset
    from trl import GRPOConfig, GRPOTrainer

    settings = dict(max_steps=3, learning_rate=1e-2, max_completion_length=8) | settings
    return GRPOTrainer(
        transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32),
        reward_funcs=lambda completion_ids, **_: [sum(ids) / 1000 for ids in completion_ids],
        args=GRPOConfig(
            str(output),
            use_cpu=True,
            bf16=False,
            per_device_train_batch_size=8,
            num_generations=4,
            report_to="none",
            save_strategy="no",
            **settings,
        ),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        peft_config=peft_config,
        rollout_func=rollouts,
    )


@pytest.mark.parametrize("lora", [False, True])
def test_trl_trains_on_rollouts_from_its_own_latest_weights(old, tmp_path, lora):
    from peft import LoraConfig

    from jaxserve.integrations.trl import Rollouts

    chats = [[{"role": "user", "content": question}] for question in QUESTIONS]
    temperature, seen = 0.7 if lora else 1.0, []
    options = dict(logprobs_mode="temperature_logprobs", load_format="dummy", **ROOMY)
    with LLM(old, devices="cpu", **options) as llm:
        rollouts = Rollouts(llm)

        def scored(model, prompt, completion):
            with torch.no_grad():
                logits = model(torch.tensor([prompt + completion])).logits[0, len(prompt) - 1 : -1]
            return (logits / temperature).log_softmax(-1)[range(len(completion)), completion]

        def checked(prompts, trainer):
            result = rollouts(prompts, trainer)
            assert llm.is_sleeping()
            assert result["prompt_ids"] == trainer._tokenize_prompts(prompts)[0]
            assert len(set(map(tuple, result["completion_ids"]))) > 4
            for *ids, found in zip(*result.values(), strict=True):
                np.testing.assert_allclose(found, scored(trainer.model, *ids), atol=1e-3)
            seen.append(scored(trainer.model, [9], [10, 11, 12]))
            return result

        adapter = LoraConfig(r=4, target_modules="all-linear") if lora else None
        prompts = chats if lora else QUESTIONS
        trainer = build_trainer(old, tmp_path, checked, prompts, adapter, temperature=temperature)
        with pytest.warns(UserWarning, match="does not apply vllm_importance_sampling_correction"):
            trainer.train()
    # The weights moved by far more than the tolerance, so stale ones would have shown.
    assert len(seen) == 3 and np.abs(np.diff(seen, axis=0)).max(axis=1).min() > 0.02


@pytest.mark.parametrize(
    "settings, message",
    [
        (dict(temperature=0.5), "temperature_logprobs"),
        (dict(generation_kwargs={"top_k": 3}), "generation_kwargs"),
    ],
)
def test_settings_that_would_be_wrong_are_refused(llm, old, tmp_path, settings, message):
    from jaxserve.integrations.trl import Rollouts

    with pytest.raises(ValueError, match=message):
        build_trainer(old, tmp_path, Rollouts(llm, sleep=False), **settings).train()


def test_options_and_adapters_that_cannot_be_honoured_are_refused(llm, old, tmp_path):
    from jaxserve.integrations.trl import Rollouts, merged_weights

    with pytest.raises(ValueError, match="seed"):
        Rollouts(llm, seed=1)
    with pytest.raises(ValueError, match="plain LoRA"):
        list(merged_weights(make_adapter(old, use_dora=True)))
    tied = make_checkpoint(tmp_path, tie_word_embeddings=True)
    with pytest.raises(ValueError, match="tied"):
        merged_weights(make_adapter(tied, target_modules=["lm_head"]))


def test_a_model_sharded_by_fsdp_2_is_gathered(llm, old, monkeypatch):
    import torch.distributed as dist
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    from jaxserve.integrations.trl import merged_weights

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    model = make_adapter(old)
    expected = {name: tensor.clone() for name, tensor in merged_weights(model)}
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        fully_shard(model, mesh=init_device_mesh("cpu", (1,)))
        with pytest.raises(ValueError, match="is sharded"):
            llm.load_weights(model.get_base_model().named_parameters())
        llm.load_weights(merged_weights(model))
    finally:
        dist.destroy_process_group()
    np.testing.assert_equal(llm.get_weights(), {name: x.numpy() for name, x in expected.items()})


def test_images_reach_the_engine_and_come_back_as_expanded_ids(tmp_path):
    """TRL's own processor needs torchvision, so the trainer here is a stand-in."""
    from trl import GRPOConfig

    from jaxserve.integrations.trl import Rollouts

    folder = make_checkpoint(tmp_path, "qwen2_vl")
    trainer = types.SimpleNamespace(
        model=transformers.AutoModelForImageTextToText.from_pretrained(folder),
        accelerator=types.SimpleNamespace(unwrap_model=lambda model: model, process_index=0),
        args=GRPOConfig(str(tmp_path), use_cpu=True, bf16=False, max_completion_length=2),
        processing_class=transformers.AutoTokenizer.from_pretrained(folder),
        chat_template=None,
        chat_template_kwargs={},
        tools=[],
        eos_token_ids=[2],
    )
    image = {"type": "image", "image": np.zeros((56, 112, 3), np.uint8)}
    with LLM(folder, devices="cpu", **ROOMY) as llm:
        result = Rollouts(llm)([[{"role": "user", "content": [image]}]], trainer)
    assert result["prompt_ids"][0].count(trainer.model.config.image_token_id) == 2 * 4
