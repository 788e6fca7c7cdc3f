"""Requests drawn from the server's own OpenAPI description, valid and not."""

import os

import pytest
import schemathesis
from hypothesis import HealthCheck, Phase, given, seed, settings
from schemathesis.checks import not_a_server_error

from tests.server.harness import HEADERS

EXAMPLES = int(os.environ.get("JAXSERVE_FUZZ_EXAMPLES", "15"))


@pytest.mark.parametrize("mode", list(schemathesis.GenerationMode))
@pytest.mark.parametrize(
    "path", ["/v1/completions", "/v1/chat/completions", "/tokenize", "/detokenize"]
)
def test_no_request_gives_a_500(tight, path, mode):
    schema = schemathesis.openapi.from_url(f"{tight.url}/openapi.json", headers=HEADERS)
    statuses = set()

    @seed(0)
    @settings(
        max_examples=EXAMPLES,
        deadline=None,
        database=None,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    @given(schema[path]["POST"].as_strategy(generation_mode=mode))
    def ask(case):
        for body in list(variants(case.body, path)):
            case.body = body
            response = case.call(base_url=tight.url, headers=HEADERS)
            case.validate_response(response, checks=[not_a_server_error])
            assert '"server_error"' not in response.text
            statuses.add(response.status_code)

    ask()
    assert (200 if mode == schemathesis.GenerationMode.POSITIVE else 400) in statuses


def variants(body, path):
    """A random body falls at its first bad field, so each field is also tried in a good one."""
    yield body
    good = {
        "/v1/completions": {"prompt": "a", "max_tokens": 2},
        "/v1/chat/completions": {"messages": [{"role": "user", "content": "a"}], "max_tokens": 2},
    }.get(path, {})
    if isinstance(body, dict):
        yield from (good | {name: value} for name, value in body.items())
