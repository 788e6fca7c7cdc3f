"""`jaxserve convert MODEL FOLDER`"""

from __future__ import annotations

import argparse

from jaxserve.config import CHOICES
from jaxserve.files import local_path


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder")
    parser.add_argument("folder", help="a new folder, or an earlier save of this model")
    parser.add_argument("--revision", help="branch, tag or commit of a hub model")
    parser.add_argument("--tokenizer", help="hub name or folder, if not the model's")
    parser.add_argument(
        "--dtype", choices=CHOICES["dtype"], default="auto", help="auto keeps each tensor's own"
    )


def run(args: argparse.Namespace) -> None:
    from jaxserve.models.weights import blueprint, orbax_format
    from jaxserve.models.weights.checkpoint import Checkpoint
    from jaxserve.models.weights.reader import Reader
    from jaxserve.models.weights.scaled import Scaled
    from jaxserve.runtime.devices.mesh import local_devices

    local_devices("cpu")  # orbax starts JAX, which would otherwise take the GPUs
    folder = local_path("folder", args.folder)
    checkpoint = Checkpoint.open(args.model, args.revision)
    files = checkpoint.settings(args.tokenizer)
    orbax_format.check_target(folder, files["config.json"])
    reader = Reader(blueprint.build(checkpoint.config, "float32"))
    tensors = {}
    for _, part, tensor, _ in reader.read(checkpoint.tensors()):
        keeps_dtype = args.dtype == "auto" or isinstance(tensor, Scaled)
        tensors[part.name] = tensor if keeps_dtype else tensor.astype(args.dtype)
    reader.check_complete()
    orbax_format.save(folder, files, tensors)
    print(f"Wrote {len(tensors)} tensors to {folder}")
