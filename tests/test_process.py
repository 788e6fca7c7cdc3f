"""What jaxserve needs of the caller's process, and what it leaves there."""

import ast
import json
import os
import re
import subprocess
import sys
import tomllib
from pathlib import Path

ROOT = Path(__file__).parents[1]
GUEST = """
import asyncio, gc, json, logging, multiprocessing, os, random, signal, sys, threading
import jax, numpy as np
from jaxserve import LLM

NORM = "model.norm.weight"

def state():
    return dict(
        jax.config.values,
        environment=dict(os.environ),
        start_method=multiprocessing.get_start_method(allow_none=True),
        threads=[thread.name for thread in threading.enumerate()],
        signals=[signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        gc=(gc.isenabled(), gc.get_threshold(), gc.get_freeze_count()),
        logging=(logging.root.level, list(logging.root.handlers)),
        random=(random.getstate(), np.random.get_state()[1].tolist()),
        event_loops=(type(asyncio.get_event_loop_policy()), asyncio.run),
        switch_interval=sys.getswitchinterval(),
    )

def answer():
    options = dict(max_model_len=16, max_num_seqs=1, max_num_batched_tokens=1)
    with LLM(sys.argv[1], devices="cpu", skip_tokenizer_init=True, **options) as llm:
        llm.generate([])
        # Of all programs, those that write a weight compile fastest.
        llm._engine.store.in_host_memory = False
        llm.load_weights({NORM: 2 * llm.get_weights()[NORM]})
        return llm.get_weights()[NORM].tolist()

before = state()
first = answer()
from jaxserve.runtime.executor import Executor
Executor.trace = None  # A second engine must find every program on the disk.
assert answer() == first
after = state()
print(json.dumps([name for name in before if before[name] != after[name]]))
"""
# Integrations import what the framework that they serve has brought.
BROUGHT = {"accelerate", "deepspeed", "pyarrow"}
DISTRIBUTIONS = {
    "PIL": "pillow",
    "orbax": "orbax_checkpoint",
    "jaxlib": "jax",
    "swift": "ms_swift",
    "tunix": "google_tunix",
}


def test_an_engine_changes_no_setting_of_the_process_and_caches_its_own_programs(tmp_path):
    environment = {name: x for name, x in os.environ.items() if "_CACHE" not in name}
    environment |= dict(XDG_CACHE_HOME=str(tmp_path), JAX_DISABLE_MOST_OPTIMIZATIONS="1")
    command = [sys.executable, "-c", GUEST, ROOT / "tests" / "trainer" / "format_1"]
    changed = subprocess.check_output(command, cwd=ROOT, env=environment, timeout=600)
    assert json.loads(changed) == []


def test_every_import_is_a_declared_dependency():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    requirements = list(project["dependencies"])
    for extra in ("eval", "ray", "swift", "trl", "tunix", "verl"):
        requirements += project["optional-dependencies"][extra]
    declared = {re.match(r"[\w-]+", line)[0].replace("-", "_") for line in requirements}

    imported = set()
    for folder in ("jaxserve", "models", "ops", "server"):
        for file in (ROOT / folder).rglob("*.py"):
            for node in ast.walk(ast.parse(file.read_bytes())):
                if isinstance(node, ast.Import):
                    imported |= {alias.name.partition(".")[0] for alias in node.names}
                elif isinstance(node, ast.ImportFrom):
                    imported.add(node.module.partition(".")[0])
    foreign = imported - sys.stdlib_module_names - BROUGHT - {"jaxserve"}
    assert {DISTRIBUTIONS.get(name, name) for name in foreign} - declared == set()
