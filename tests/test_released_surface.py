"""All that release 0.1.0 made public is still there. It may only be added to.

`released_surface.json` is recorded by running this file with a checkout of that release on
PYTHONPATH.
"""

import argparse
import dataclasses
import importlib
import inspect
import json
import pickle
from pathlib import Path

import pytest

import jaxserve

RECORD = Path(__file__).with_name("released_surface.json")
MODULES = {
    "jaxserve": jaxserve.__all__,
    "jaxserve.config": ["EngineConfig"],
    "jaxserve.sampling_params": ["BeamSearchParams", "SamplingParams", "StructuredOutputsParams"],
    "jaxserve.outputs": [
        "BeamSearchOutput",
        "BeamSearchSequence",
        "CompletionOutput",
        "ContinuationScore",
        "Logprob",
        "Logprobs",
        "RequestOutput",
        "Stats",
    ],
    "jaxserve.training": ["token_logprobs"],
}
INTEGRATIONS = {
    "jaxserve.integrations.lm_eval": ["JaxserveLM"],
    "jaxserve.integrations.ray_data": ["connect", "generate", "score"],
    "jaxserve.integrations.trl": ["Rollouts", "merged_weights"],
}
SPECIAL_METHODS = {"__call__", "__enter__", "__exit__", "__getitem__", "__len__"}

# Each function below gives a dict from a name to a list of facts, all of which must stay true.


def describe_call(function):
    """Each argument with its position and default. A new required one changes the first fact."""
    arguments = inspect.signature(function).parameters.values()
    required = []
    facts = []
    for position, argument in enumerate(arguments):
        if argument.kind in (argument.VAR_POSITIONAL, argument.VAR_KEYWORD):
            facts.append(argument.kind.description)
            continue
        if argument.kind is not argument.KEYWORD_ONLY:
            facts.append(f"{position}: {argument.name}")
        if argument.default is argument.empty:
            required.append(argument.name)
        else:
            default = argument.default
            facts.append(f"{argument.name}={getattr(default, '__name__', repr(default))}")
    awaited = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    return [f"{'async ' if awaited else ''}requires ({', '.join(required)})", *facts]


def describe_class(name, cls):
    if issubclass(cls, BaseException):
        return {name: [f"is a {base.__name__}" for base in cls.__mro__]}
    if issubclass(cls, dict):
        return {name: [f"key {key}" for key in cls.__annotations__]}
    if issubclass(cls, int):
        return {name: [f"{member.name}={member.value}" for member in cls]}
    found = {name: describe_call(cls)}
    if dataclasses.is_dataclass(cls):
        found[name] += [f"field {field.name}" for field in dataclasses.fields(cls)]
    for base in reversed(cls.__mro__):
        if not base.__module__.startswith("jaxserve"):
            continue
        for attribute, member in vars(base).items():
            if attribute.startswith("_") and attribute not in SPECIAL_METHODS:
                continue
            if isinstance(member, property):
                found[f"{name}.{attribute}"] = ["property"]
            elif inspect.isfunction(member) or isinstance(member, classmethod):
                found[f"{name}.{attribute}"] = describe_call(getattr(cls, attribute))
    return found


def describe_modules(modules):
    found = {}
    for module, names in modules.items():
        for name in names:
            value = getattr(importlib.import_module(module), name)
            if module != "jaxserve" and name in jaxserve.__all__:
                found[f"{module}.{name}"] = [f"is jaxserve's: {value is getattr(jaxserve, name)}"]
            elif inspect.isclass(value):
                found |= describe_class(f"{module}.{name}", value)
            else:
                found[f"{module}.{name}"] = describe_call(value)
    return found


def describe_commands():
    from jaxserve.cli import COMMANDS

    found = {}
    for command in COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"jaxserve.cli.{command}").add_arguments(parser)
        required = [action.dest for action in parser._actions if action.required]
        facts = found[f"jaxserve {command}"] = [f"requires ({', '.join(required)})"]
        for action in parser._actions:
            for spelling in action.option_strings or [action.dest]:
                facts.append(spelling)
                if action.default not in (None, argparse.SUPPRESS):
                    facts.append(f"{spelling}={action.default}")
                facts += [f"{spelling} takes {choice}" for choice in action.choices or ()]
    return found


def describe_server():
    from fastapi.testclient import TestClient

    from jaxserve.server.app import build_app
    from jaxserve.server.service import Service
    from jaxserve.server.settings import Settings

    model = Path(__file__).parent / "trainer" / "format_1"
    options = dict(load_format="dummy", devices="cpu", max_model_len=32, num_gpu_blocks_override=2)
    with jaxserve.AsyncLLM(model, skip_tokenizer_init=True, **options) as llm:
        client = TestClient(build_app(Service(llm, Settings(("m",), rl_routes=True))))
        api = client.get("/openapi.json").json()
        metrics = client.get("/metrics").text.splitlines()
    found = {"metrics": [line.removeprefix("# TYPE ") for line in metrics if "# TYPE" in line]}
    for path, methods in api["paths"].items():
        for method, route in methods.items():
            facts = [f"{each['in']} {each['name']}" for each in route.get("parameters", ())]
            if "requestBody" in route:
                reference = route["requestBody"]["content"]["application/json"]["schema"]["$ref"]
                body = api["components"]["schemas"][reference.rpartition("/")[2]]
                facts.append(f"requires ({', '.join(body.get('required', ()))})")
                facts += [f"field {name}" for name in body["properties"]]
            found[f"{method.upper()} {path}"] = facts
    return found


PARTS = {
    "python": lambda: describe_modules(MODULES),
    "integrations": lambda: describe_modules(INTEGRATIONS),
    "commands": describe_commands,
    "server": describe_server,
}


@pytest.mark.parametrize("part", PARTS)
def test_the_released_surface_is_kept(part):
    released = json.loads(RECORD.read_text())[part]
    found = PARTS[part]()
    assert not released.keys() - found.keys()
    lost = [(name, fact) for name in released for fact in released[name] if fact not in found[name]]
    assert not lost


def test_outputs_that_the_release_pickled_still_open():
    """The file has what generate, beam_search, score_continuations and stats returned there."""
    stored = pickle.loads(RECORD.with_name("released_outputs.pickle").read_bytes())
    output, beams, score, stats = stored
    (sample,) = output.outputs
    assert sample.logprobs[0] == {332: jaxserve.Logprob(-1.3934698104858398, 1, "tan")}
    assert output.prompt_logprobs.ranks.tolist() == [0, 213, 299]
    assert [beam.text for beam in beams.sequences] == ["tantan", " largestq"]
    assert score.logprobs == [-7.983689785003662]
    assert stats.generated_tokens == 6
    for each in (*stored, sample, *beams.sequences):
        # A field that was added since must read as its default.
        assert dataclasses.replace(each) == each


def record():
    parts = []
    for part, describe in PARTS.items():
        lines = [f'  "{name}": {json.dumps(facts)}' for name, facts in describe().items()]
        parts.append(f'"{part}": {{\n' + ",\n".join(lines) + "\n}")
    RECORD.write_text("{\n" + ",\n".join(parts) + "\n}\n")


if __name__ == "__main__":
    record()
