"""Under TRL each rank has its own prompts, and the ranks of a group must generate the same ones."""

from types import SimpleNamespace

from jaxserve.config import EngineConfig


def test_a_group_pools_its_prompts_and_each_rank_takes_back_its_own(monkeypatch):
    from jaxserve.integrations import trl

    by_rank = [["a"], ["b", "c"], ["d", "e"], ["f"]]
    monkeypatch.setattr(trl, "gather_object", lambda _: by_rank)
    config = EngineConfig(
        "model", tensor_parallel_size=2, distributed_executor_backend="external_launcher"
    )
    rollouts = trl.Rollouts(SimpleNamespace(engine_config=config), sleep=False)
    for rank, prompts in enumerate(by_rank):
        pooled, own = rollouts._pooled(prompts, rank)
        assert pooled == list("abc" if rank < 2 else "def") and pooled[own] == prompts
