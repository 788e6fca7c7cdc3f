"""veRL on jaxserve: `actor_rollout_ref.rollout.name=jaxserve`."""
