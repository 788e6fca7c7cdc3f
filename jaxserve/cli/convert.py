"""`jaxserve convert MODEL FOLDER`"""

from __future__ import annotations

import argparse
from pathlib import Path

from jaxserve.config import CHOICES


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder")
    parser.add_argument("folder", type=Path, help="a new folder, or an earlier save of this model")
    parser.add_argument("--revision", help="branch, tag or commit of a hub model")
    parser.add_argument("--tokenizer", help="hub name or folder, if not the model's")
    parser.add_argument(
        "--dtype", choices=CHOICES["dtype"], default="auto", help="auto keeps each tensor's own"
    )


def run(args: argparse.Namespace) -> None:
    from jaxserve.models.weights import blueprint as weights
    from jaxserve.models.weights import orbax_format
    from jaxserve.models.weights.checkpoint import Checkpoint
    from jaxserve.runtime.devices.mesh import local_devices
    from jaxserve.runtime.tensors import check

    local_devices("cpu")  # orbax starts JAX, which would otherwise take the GPUs
    checkpoint = Checkpoint.open(args.model, args.revision)
    folder = args.folder.expanduser()
    files = checkpoint.settings(args.tokenizer)
    orbax_format.check_target(folder, files["config.json"])
    blueprint = weights.build(checkpoint.config, "float32")
    tensors = {}
    missing = set(blueprint.parts)
    for name, tensor in checkpoint.tensors():
        location = blueprint.locate(name, tensor.shape)
        if location:
            _, part = location
            check(name, tensor)
            tensors[name] = tensor if args.dtype == "auto" else tensor.astype(args.dtype)
            missing.discard(part.name)
    if missing:
        raise ValueError(f"the checkpoint lacks {len(missing)} tensors, such as {min(missing)}")
    orbax_format.save(folder, files, tensors)
    print(f"Wrote {len(tensors)} tensors to {folder}")
