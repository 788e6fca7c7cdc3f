"""ms-swift's GRPO on jaxserve. `python -m jaxserve.integrations.swift` locates the plug-in."""

__all__ = ["use_jaxserve"]


def use_jaxserve() -> None:
    """Makes `--use_vllm true` mean jaxserve. Call it from a file given to `--external_plugins`."""
    from swift.trainers import TrainerFactory

    TrainerFactory.TRAINER_MAPPING["grpo"] = (
        "jaxserve.integrations.swift.trainer.JaxserveGRPOTrainer"
    )
