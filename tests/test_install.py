"""Installed outside the checkout it generates, even beside a user's own `models.py`."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PIP = [sys.executable, "-m", "pip", "--quiet"]
# The dependencies are those already installed, so nothing is downloaded.
OFFLINE = ["--no-deps", "--no-index", "--no-build-isolation"]
TRAINER = """
import sys
import jaxserve, models, ops, server
from jaxserve import LLM, SamplingParams

assert jaxserve.__file__.startswith(sys.argv[2]) and models.MINE and ops.MINE and server.MINE
llm = LLM(sys.argv[1], devices="cpu", max_num_batched_tokens=1, max_model_len=32)
(output,) = llm.generate("Hello", SamplingParams(max_tokens=3, allowed_token_ids=[63]))
print(output.outputs[0].text)
"""


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A git repository of the source as it is now, links kept as links."""
    folder = tmp_path_factory.mktemp("repository")
    for name in ("jaxserve", "models", "ops", "server"):
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(ROOT / name, folder / name, symlinks=True, ignore=ignore)
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = ["git", "-c", "user.name=test", "-c", "user.email=test@invalid", "-c", "commit.gpgsign=0"]
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "Source"]):
        subprocess.run([*git, *command], cwd=folder, check=True)
    return folder


@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_is_whole_and_generates(source, repository, tiny_checkpoint, tmp_path):
    site, project = tmp_path / "site", tmp_path / "project"
    package = f"git+{repository.as_uri()}"
    if source == "wheel":
        subprocess.run([*PIP, "wheel", *OFFLINE, "-w", tmp_path, repository], check=True)
        (package,) = tmp_path.glob("*.whl")
    subprocess.run([*PIP, "install", *OFFLINE, "--no-compile", "-t", site, package], check=True)

    assert {path.name.split("-")[0] for path in site.iterdir()} == {"jaxserve", "bin"}
    for name in ("models", "ops", "server"):
        for file in (repository / name).rglob("*.py"):
            assert (site / "jaxserve" / file.relative_to(repository)).is_file()

    project.mkdir()
    for name in ("models", "ops", "server"):
        (project / f"{name}.py").write_text("MINE = True")
    (project / "train.py").write_text(TRAINER)
    # This is also the one engine that is compiled as a user's is, with all of XLA's optimizations.
    environment = os.environ | dict(PYTHONPATH=str(site), XLA_FLAGS="")
    environment["JAX_DISABLE_MOST_OPTIMIZATIONS"] = "0"
    where = dict(cwd=project, env=environment, text=True)
    command = [sys.executable, "train.py", tiny_checkpoint, site]
    assert subprocess.check_output(command, **where) == "XXX\n"
    assert "generate" in subprocess.check_output([site / "bin" / "jaxserve", "--help"], **where)
