"""Which models `batch_invariant=True` can serve."""

from jaxserve.models.spec import ModelConfig


def check_exact(config: ModelConfig) -> None:
    """Refuses a model with a part whose bits depend on the batch."""
    if config.is_recurrent:
        raise ValueError(
            f"batch_invariant=True is not supported for {config.architecture}, whose DeltaNet "
            "layers round by where a prompt is cut; leave it out"
        )
