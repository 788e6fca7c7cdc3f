"""Tunix's GRPO learner trains a tiny Qwen2 on our rollouts, and its other models score alike."""

import ast
import importlib
import json
import warnings

import jax
import numpy as np
import pytest

from tests.engines import ROOMY
from tests.tiny import EOS, VOCAB_SIZE, save_tokenizer

QUESTIONS = ["Hello world!", "The capital of France is", "one, two, three", "What is this?"]
LORA = dict(module_path=".*_proj", rank=4, alpha=8.0)
STEPS = 2
# Tunix's name for each size, Hugging Face's, and the size.
SIZES = [
    ("num_layers", "num_hidden_layers", 2),
    ("vocab_size", "vocab_size", VOCAB_SIZE),
    ("embed_dim", "hidden_size", 64),
    ("hidden_dim", "intermediate_size", 96),
    ("num_heads", "num_attention_heads", 4),
    ("head_dim", "head_dim", 16),
    ("num_kv_heads", "num_key_value_heads", 2),
    ("rope_theta", "rope_theta", 10000),
    ("norm_eps", "rms_norm_eps", 1e-6),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """No weights: the engine has only those that Tunix sends."""
    folder = tmp_path_factory.mktemp("model")
    config = dict(model_type="qwen2", max_position_embeddings=2048, eos_token_id=EOS)
    config |= {name: size for _, name, size in SIZES}
    (folder / "config.json").write_text(json.dumps(config))
    save_tokenizer(folder)
    return folder


def make_model(lora, family="Qwen2", **settings):
    import qwix
    from flax import nnx

    module = importlib.import_module(f"tunix.models.{family.lower()}.model")
    config = module.ModelConfig(**{name: size for name, _, size in SIZES}, **settings)
    model = getattr(module, family)(config, rngs=nnx.Rngs(0))
    rng = np.random.default_rng(0)

    def random(weight):
        noise = rng.normal(0, 0.2, weight.shape).astype(np.float32)
        return jax.numpy.asarray(noise + (weight.ndim == 1))

    nnx.update(model, jax.tree.map(random, nnx.state(model, nnx.Param)))
    if not lora:
        return model
    inputs = model.get_model_input()
    return qwix.apply_lora_to_model(model, qwix.LoraProvider(**LORA), **inputs, rngs=nnx.Rngs(1))


@pytest.mark.parametrize("lora, devices", [(False, 2), (True, 1)])
def test_tunix_trains_on_our_rollouts(lora, devices, folder):
    import optax
    import transformers
    from tunix.rl import rl_cluster
    from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
    from tunix.rl.rollout.base_rollout import RolloutConfig

    from jaxserve.integrations.tunix import JaxserveRollout

    mesh = jax.sharding.Mesh(np.array(jax.devices()[:devices]).reshape(-1, 1), ("fsdp", "tp"))
    config = rl_cluster.ClusterConfig(
        role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
        rollout_engine=JaxserveRollout,
        offload_to_cpu=False,
        training_config=rl_cluster.RLTrainingConfig(
            actor_optimizer=optax.adam(1e-2), eval_every_n_steps=100, max_steps=STEPS
        ),
        rollout_config=RolloutConfig(
            max_tokens_to_generate=6,
            max_prompt_length=16,
            temperature=0.7,
            top_k=20,
            top_p=0.9,
            return_logprobs=True,
            seed=0,
            rollout_vllm_model_version=str(folder),
            rollout_vllm_lora_config=LORA if lora else None,
            rollout_vllm_kwargs=ROOMY,
        ),
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    cluster = rl_cluster.RLCluster(
        actor=make_model(lora), reference=None, tokenizer=tokenizer, cluster_config=config
    )
    rollout = cluster.rollout
    generate = cluster.generate
    drawn = []

    def padded(output):
        return np.array([np.pad(row, (0, 6 - len(row))) for row in output.tokens])

    def scored(output, temperature):
        """By Tunix's own model, as it is now."""
        tokens = padded(output)
        logprobs = cluster.get_actor_per_token_logps(
            output.left_padded_prompt_tokens, tokens, 0, EOS, temperature=temperature
        )
        return np.asarray(logprobs)[tokens != 0]

    def checked(*arguments, **options):
        output = generate(*arguments, **options)
        tokens = padded(output)
        raw = rollout.get_per_token_logps(output.left_padded_prompt_tokens, tokens)
        expected = scored(output, 0.7)
        found = np.concatenate(output.logprobs)[np.concatenate(output.tokens) != 0]
        np.testing.assert_allclose(found, expected, atol=1e-3)
        drawn.append((output, expected))
        if len(drawn) == STEPS:
            np.testing.assert_allclose(raw[tokens != 0], scored(output, 1.0), atol=1e-3)
            # The weights moved by far more than the tolerance, so stale ones would have shown.
            first, before = drawn[0]
            assert np.abs(scored(first, 0.7) - before).max() > 0.05
        return output

    def reward(prompts, completions, **_):
        return [sum(map(ord, text)) % 100 / 100 for text in completions]

    cluster.generate = checked
    learner = GRPOLearner(cluster, GRPOConfig(num_generations=2, beta=0.0), reward)
    learner.train([{"prompts": np.array(QUESTIONS)} for _ in range(STEPS)])
    assert len(drawn) == STEPS
    assert rollout.llm.engine_config.tensor_parallel_size == devices


def make_rollout(model, folder, **options):
    import transformers
    from tunix.rl.rollout.base_rollout import RolloutConfig

    from jaxserve.integrations.tunix import JaxserveRollout

    config = RolloutConfig(
        rollout_vllm_model_version=str(folder), rollout_vllm_kwargs=ROOMY | options
    )
    mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
    return JaxserveRollout(model, transformers.AutoTokenizer.from_pretrained(folder), mesh, config)


def gap_to_tunix(model, folder, overrides):
    """The largest difference between the engine's logprobs and those of Tunix's model."""
    from flax import nnx
    from tunix.rl.common import compute_per_token_logps

    rollout = make_rollout(model, folder, hf_overrides=overrides)
    prompt, completion = np.random.default_rng(0).integers(40, 120, size=(2, 1, 24))
    found = rollout.get_per_token_logps(prompt, completion)
    rollout.close()
    expected = compute_per_token_logps(*nnx.split(model), prompt, completion, 0, EOS)
    return np.abs(found - expected).max()


def test_qwen3_scores_as_in_tunix(folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Tunix's model")
        assert gap_to_tunix(make_model(False, "Qwen3"), folder, {"model_type": "qwen3"}) < 1e-3


@pytest.mark.parametrize(
    "family, settings",
    [
        ("Llama3", dict(model_type="llama")),
        ("Llama3", dict(model_type="llama", rope_parameters={"rope_theta": 500_000})),
        ("Qwen2", dict(rope_scaling={"rope_type": "yarn", "factor": 4})),
    ],
)
def test_a_rope_that_tunix_lacks_gets_a_warning_whose_remedy_works(family, settings, folder):
    model = make_model(False, family)
    with pytest.warns(UserWarning, match="Tunix's model") as caught:
        assert gap_to_tunix(model, folder, settings) > 0.05
    (message,) = [str(each.message) for each in caught if "hf_overrides" in str(each.message)]
    remedy = ast.literal_eval(message.split(" = ")[-1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Tunix's model")
        assert gap_to_tunix(model, folder, settings | remedy) < 1e-3


def test_an_engine_narrower_than_the_trainer_gets_a_warning(folder):
    llama = dict(model_type="llama", rope_theta=1_000_000)
    for model, overrides in [(make_model(False), {}), (make_model(False, "Llama3"), llama)]:
        with pytest.warns(UserWarning, match="rounds small updates away"):
            make_rollout(model, folder, dtype="bfloat16", hf_overrides=overrides).close()
    with warnings.catch_warnings():
        warnings.filterwarnings("error", "Tunix's model")
        make_rollout(make_model(False, dtype="bfloat16"), folder, dtype="bfloat16").close()
