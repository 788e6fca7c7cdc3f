"""veRL imports this through its `verl.plugins` entry point, in each of its processes."""

import importlib

from verl.workers.rollout.base import _ROLLOUT_REGISTRY
from verl.workers.rollout.replica import RolloutReplicaRegistry

# By name, so that a run on another engine never imports JAX.
_ROLLOUT_REGISTRY["jaxserve", "async"] = "jaxserve.integrations.verl.rollout.JaxserveRollout"
RolloutReplicaRegistry.register(
    "jaxserve",
    lambda: importlib.import_module("jaxserve.integrations.verl.replica").JaxserveReplica,
)
