"""Starts an engine on the cards of a group of veRL's workers."""

from __future__ import annotations

import asyncio
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
from verl.plugin.platform import get_platform
from verl.workers.rollout.replica import RolloutMode, RolloutReplica

from jaxserve.integrations.verl.server import Server, server_name


class JaxserveReplica(RolloutReplica):
    async def launch_servers(self) -> None:
        self._refuse_unsupported()
        places = await asyncio.gather(*(w.__ray_call__.remote(_place) for w in self.workers))
        nodes, cards = zip(*places, strict=True)
        # The workers hold the cards, so the server asks Ray for none and is shown theirs.
        platform = get_platform()
        variables = dict.fromkeys(platform.ray_noset_envvars(), "1")
        variables[platform.visible_devices_envvar()] = ",".join(cards)
        name = server_name(self.replica_rank)
        actor: Any = ray.remote(Server).options(
            name=name + self.name_suffix,
            scheduling_strategy=NodeAffinitySchedulingStrategy(nodes[0], soft=False),
            runtime_env={"env_vars": variables},
            max_concurrency=self.max_concurrency,
        )
        server = actor.remote(
            self.config,
            self.model_config,
            self.replica_rank,
            shares_cards=self.rollout_mode == RolloutMode.HYBRID,
            devices="cpu" if platform.device_name == "cpu" else "gpu",
        )
        await server.start.remote()
        self.servers = [server]
        self._server_handle = server
        self._server_address = name  # veRL's load balancer needs only a key: there is no HTTP

    def _refuse_unsupported(self) -> None:
        config = self.config
        asked = {
            "a reward or teacher model": self.is_reward_model or self.is_teacher_model,
            "a replica that spans nodes": self.nnodes > 1,
            "rollout.data_parallel_size": config.data_parallel_size > 1,
            "rollout.pipeline_model_parallel_size": config.pipeline_model_parallel_size > 1,
            "rollout.expert_parallel_size": config.expert_parallel_size > 1,
            "rollout.quantization": config.quantization,
            "rollout.full_determinism": config.full_determinism,
            "rollout.mtp": config.mtp and config.mtp.enable and config.mtp.enable_rollout,
            "rollout.profiler": config.profiler and config.profiler.enable,
            "rollout.prometheus": config.prometheus.enable,
            "rollout.scheduling_policy": config.scheduling_policy not in (None, "fcfs"),
        }
        refused = [name for name, is_asked in asked.items() if is_asked]
        if refused:
            raise ValueError(f"rollout.name=jaxserve does not support {', '.join(refused)}")


def _place(worker: Any) -> tuple[str, str]:
    """Runs in a worker, and gives its node and its card."""
    context = ray.get_runtime_context()
    return context.get_node_id(), context.get_accelerator_ids()["GPU"][0]
