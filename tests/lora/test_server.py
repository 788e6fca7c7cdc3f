"""Adapters by model name, and sampling masks, over HTTP."""

import json

import numpy as np
import pytest

from jaxserve.cli import main
from tests.engines import id_prompt
from tests.lora.conftest import OPTIONS
from tests.lora.reference import token_logprobs
from tests.server.harness import Server, as_flags
from tests.tiny import reference_model

PROMPT = id_prompt(40)["prompt_token_ids"]
SAMPLED = dict(prompt=PROMPT, max_tokens=4, ignore_eos=True, top_k=383, logprobs=0, seed=0)


def test_a_client_chooses_an_adapter_as_the_model(base, adapters, tmp_path):
    first, second, _ = adapters
    flags = as_flags(OPTIONS).replace(" True", "") + " --enable-rl-routes --lora-modules"
    modules = f"a={first.request.path}", json.dumps({"name": "b", "path": second.request.path})
    with Server(tmp_path, base, flags, *modules) as server:
        listed = [(model["id"], model.get("parent")) for model in server.ok("/v1/models")["data"]]
        assert listed == [("m", None), ("alias", None), ("a", "m"), ("b", "m")]
        assert server.ok("/v1/models/b")["id"] == "b"
        assert server.ask("/v1/completions", dict(SAMPLED, model=first.request.path))[0] == 404

        for name, model in dict(a=first.model, b=second.model, m=reference_model(base)).items():
            (sample,) = server.ok("/rollouts", model=name, **SAMPLED)["samples"]
            expected = token_logprobs(model, PROMPT + sample["token_ids"])[-4:]
            np.testing.assert_allclose(sample["logprobs"], expected, atol=1e-3)
            assert [len(mask) for mask in sample["sampling_mask"]] == [383] * 4

            reply = server.ok("/v1/completions", model=name, **SAMPLED)
            assert reply["model"] == name
            found = reply["choices"][0]["logprobs"]["token_logprobs"]
            np.testing.assert_allclose(found, expected, atol=1e-3)

        chat = dict(messages=[{"role": "user", "content": "Hi"}], max_tokens=8, temperature=0)
        replies = [server.ok("/v1/chat/completions", model=name, **chat) for name in "am"]
        assert [reply["model"] for reply in replies] == ["a", "m"]
        assert replies[0]["choices"] != replies[1]["choices"]


@pytest.mark.parametrize(
    "flags, message",
    [
        ("--lora-modules a=x", "needs --enable-lora"),
        ("--enable-lora --lora-modules a=x a=y", "'a' is taken"),
        ("--enable-lora --lora-modules x", "NAME=PATH"),
        ("--enable-lora --lora-modules {", "not JSON"),
        ("--enable-lora --lora-modules a=/absent", "has no adapter_config.json"),
    ],
)
def test_bad_modules_stop_the_server_before_it_listens(base, flags, message):
    with pytest.raises(SystemExit, match=message):
        main(["serve", str(base), "--devices", "cpu", "--port", "0", *flags.split()])
