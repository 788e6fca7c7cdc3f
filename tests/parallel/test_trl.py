"""Under TRL each rank has its own prompts, and the ranks of a group must generate the same ones."""

from types import SimpleNamespace

from jaxserve.config import EngineConfig


def test_a_group_pools_its_prompts_and_each_rank_takes_back_its_own(monkeypatch):
    from jaxserve.integrations import colocated

    by_rank = [["a"], ["b", "c"], ["d", "e"], ["f"]]
    monkeypatch.setattr(colocated, "gather_object", lambda _: by_rank)
    config = EngineConfig(
        "model", tensor_parallel_size=2, distributed_executor_backend="external_launcher"
    )
    llm = SimpleNamespace(engine_config=config)
    for rank, prompts in enumerate(by_rank):
        pooled, own = colocated.pooled(llm, prompts, rank)
        assert pooled == list("abc" if rank < 2 else "def") and pooled[own] == prompts
