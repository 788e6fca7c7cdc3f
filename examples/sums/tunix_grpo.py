"""GRPO with Tunix on one GPU: tunix_grpo.py [FOLDER], where the folder holds SmolLM2-135M."""

import random
import sys

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import snapshot_download
from task import MODEL, compute_score, sums
from transformers import AutoTokenizer
from tunix.models.llama3.model import ModelConfig
from tunix.models.llama3.params import create_model_from_safe_tensors
from tunix.rl import rl_cluster
from tunix.rl.grpo.grpo_learner import GRPOConfig, GRPOLearner
from tunix.rl.rollout.base_rollout import RolloutConfig

from jaxserve.integrations.tunix import JaxserveRollout

STEPS = 25
QUESTIONS_A_STEP = 32
THETA = 1_000_000  # Tunix's Llama3 has no other, so the engine must use it too.
SIZES = ModelConfig(
    num_layers=30,
    vocab_size=49152,
    embed_dim=576,
    hidden_dim=1536,
    num_heads=9,
    head_dim=64,
    num_kv_heads=3,
    rope_theta=THETA,
    norm_eps=1e-5,
    weight_tying=True,
)


def reward(prompts, completions, total, **_):
    return [compute_score(*pair) for pair in zip(completions, total, strict=True)]


def batches(tokenizer):
    questions = list(sums())
    rng = random.Random(0)
    for _ in range(STEPS):
        chats, totals = zip(*rng.sample(questions, QUESTIONS_A_STEP), strict=True)
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, tokenize=False)
        yield dict(prompts=np.array(prompts), total=np.array(totals))


def report(step):
    for name in ("rewards/score/mean", "sampler_trainer/logp_diff_mean"):
        if name in step.metrics:
            values, combine = step.metrics[name]
            print(f"step {step.global_steps}: {name} {combine(values):.4f}")


folder = sys.argv[1] if sys.argv[1:] else snapshot_download(MODEL, ignore_patterns="*/*")
# Tunix masks every padding token, and SmolLM2's own also ends each turn of a chat.
tokenizer = AutoTokenizer.from_pretrained(folder, pad_token="<|endoftext|>")
mesh = jax.sharding.Mesh(np.array([jax.devices()[:1]]), ("fsdp", "tp"))
rope = {"rope_type": "default", "rope_theta": THETA}
rollout = RolloutConfig(
    max_prompt_length=64,
    max_tokens_to_generate=12,
    temperature=1.0,
    return_logprobs=True,
    kv_cache_size=256,
    rollout_vllm_model_version=folder,
    rollout_vllm_hbm_utilization=0.3,
    rollout_vllm_kwargs={"hf_overrides": {"rope_scaling": rope}},
)
training = rl_cluster.RLTrainingConfig(
    actor_optimizer=optax.adam(1e-4), eval_every_n_steps=STEPS, max_steps=STEPS
)
config = rl_cluster.ClusterConfig(
    role_to_mesh=dict.fromkeys(rl_cluster.Role, mesh),
    rollout_engine=JaxserveRollout,
    offload_to_cpu=False,
    training_config=training,
    rollout_config=rollout,
)
# Llama3 computes in its weights' dtype, which must be the engine's.
actor = create_model_from_safe_tensors(folder, SIZES, mesh, jnp.bfloat16)
cluster = rl_cluster.RLCluster(
    actor=actor, reference=None, tokenizer=tokenizer, cluster_config=config
)
cluster.with_external_metrics_logger(report)
algorithm = GRPOConfig(num_generations=8, beta=0.0, sampler_is="token")
GRPOLearner(cluster, algorithm, reward).train(batches(tokenizer))
