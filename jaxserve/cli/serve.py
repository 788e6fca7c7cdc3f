"""`jaxserve serve MODEL`"""

from __future__ import annotations

import argparse
import importlib.util
import json
import os
from pathlib import Path

from jaxserve.cli import options
from jaxserve.lora.request import LoRARequest
from jaxserve.server.settings import Settings
from jaxserve.text.template import read_template

_LIMITS = {
    "max_body_bytes": "longest body of a request",
    "max_queued_sequences": "most choices being answered at once; more get 429",
    "max_queued_bytes": "most memory for the requests being answered",
    "client_timeout": "seconds that a client may take to send a request, or go without reading",
    "step_timeout": "seconds after which a step counts as stuck, and the server exits",
    "drain_timeout": "seconds that running requests get after SIGTERM",
    "media_timeout": "seconds to fetch one image",
    "max_weights_bytes": "longest body of a request to /load_weights",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("model", help="hub name or folder")
    add = parser.add_argument_group("server options").add_argument
    add("--host", default="127.0.0.1", help="(default: %(default)s)")
    add("--port", type=int, default=8000, help="0 picks a free one (default: %(default)s)")
    add("--api-key", help="required but at /health (default: $JAXSERVE_API_KEY or $VLLM_API_KEY)")
    add("--served-model-name", nargs="+", metavar="NAME", help="what clients call the model")
    add(
        "--lora-modules",
        nargs="+",
        default=[],
        metavar="NAME=PATH",
        help="LoRA adapters, which clients choose as the model; needs --enable-lora",
    )
    add("--chat-template", help="a Jinja template, or its file, in place of the model's")
    add(
        "--tool-call-parser",
        choices=("auto", "hermes", "llama3_json", "mistral", "qwen3_coder", "qwen3_xml"),
        default="auto",
        help="the form in which the model writes tool calls; auto asks the chat template",
    )
    add("--enable-auto-tool-choice", action="store_true", help="accepted from vLLM; always on")
    add(
        "--generation-config",
        choices=("auto", "none", "vllm"),
        default="auto",
        help="auto: a request that sets no sampling option gets the checkpoint's; vllm: as none",
    )
    add(
        "--allowed-media-domains",
        nargs="+",
        default=[],
        metavar="HOST[:PORT]",
        help="where images may be fetched from (default: nowhere, only data URLs)",
    )
    add("--enable-log-requests", action="store_true", help="log prompts and their options")
    add("--disable-log-stats", action="store_true", help="log no periodic line of throughput")
    add("--enable-rl-routes", action="store_true", help="let clients sleep it and load weights")
    add("--weights-folder", type=Path, help="where /load_weights may read from (default: nowhere)")
    add("--replicas", type=int, metavar="N", help="serve from N engines, through Ray Serve")
    add("--ray-address", help="the cluster for the replicas (default: a private one on this host)")
    for name, text in _LIMITS.items():
        default = getattr(Settings, name)
        flag = f"--{name.replace('_', '-')}"
        text = f"{text} (default: {default})"
        add(flag, type=type(default), default=default, metavar="N", help=text)
    options.add_engine_options(parser)


def run(args: argparse.Namespace) -> None:
    from jaxserve.server.process import serve

    if not 0 <= args.port < 2**16:
        raise ValueError(f"--port must be from 0 to 65535; got {args.port}")
    for name in _LIMITS:
        if not 0 < getattr(args, name) < float("inf"):
            raise ValueError(f"--{name.replace('_', '-')} must be a number above 0")
    keys = (args.api_key, os.environ.get("JAXSERVE_API_KEY"), os.environ.get("VLLM_API_KEY"))
    api_key = next((key for key in keys if key is not None), None)
    if api_key == "":
        raise ValueError("the API key is empty; give one, or leave it out to serve without a key")
    if args.weights_folder and not (args.enable_rl_routes and args.weights_folder.is_dir()):
        raise ValueError("--weights-folder must be a folder, and needs --enable-rl-routes")
    engine = options.engine_options(args)
    model_names = tuple(args.served_model_name or [args.model])
    loras = _lora_modules(args.lora_modules, model_names)
    if loras:
        if not engine.get("enable_lora"):
            raise ValueError("--lora-modules needs --enable-lora")
        engine.setdefault("max_cpu_loras", len(loras))
    settings = Settings(
        model_names=model_names,
        loras=loras,
        api_key=api_key,
        chat_template=None if args.chat_template is None else read_template(args.chat_template),
        tool_call_parser=args.tool_call_parser,
        checkpoint_defaults=args.generation_config == "auto",
        log_requests=args.enable_log_requests,
        log_stats=not args.disable_log_stats,
        allowed_media_domains=tuple(args.allowed_media_domains),
        rl_routes=args.enable_rl_routes,
        weights_folder=args.weights_folder and args.weights_folder.resolve(),
        **{name: getattr(args, name) for name in _LIMITS},
    )
    if args.replicas is None and args.ray_address is None:
        return serve(args.host, args.port, settings, {"model": args.model, **engine})
    if not importlib.util.find_spec("ray"):
        raise ValueError("--replicas and --ray-address need Ray; install jaxserve[ray]")
    from jaxserve.integrations.ray_serve import serve_replicas

    serve_replicas(
        args.host, args.port, settings, args.model, engine, args.replicas, args.ray_address
    )


def _lora_modules(entries: list[str], model_names: tuple[str, ...]) -> tuple[LoRARequest, ...]:
    loras: dict[str, LoRARequest] = {}
    for number, entry in enumerate(entries, start=1):
        name, path = _name_and_path(entry)
        if name in loras or name in model_names:
            raise ValueError(f"--lora-modules: the name {name!r} is taken")
        loras[name] = LoRARequest(name, number, path)
    return tuple(loras.values())


def _name_and_path(entry: str) -> tuple[str, str]:
    name, _, path = entry.partition("=")
    fields = {"name": name, "path": path}
    if entry.startswith("{"):
        try:
            fields = json.loads(entry)
        except ValueError as error:
            raise ValueError(f"--lora-modules: {entry!r} is not JSON ({error})") from None
        fields.pop("base_model_name", None)  # a label in vLLM; the parent is the served model
    are_texts = all(isinstance(value, str) and value for value in fields.values())
    if fields.keys() != {"name", "path"} or not are_texts:
        raise ValueError(f"--lora-modules takes NAME=PATH, or JSON with those two; got {entry!r}")
    return fields["name"], fields["path"]
