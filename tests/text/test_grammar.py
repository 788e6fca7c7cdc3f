import json
import re

import numpy as np
import pytest

from jaxserve.sampling_params import StructuredOutputsParams
from jaxserve.text.grammar_compiler import GrammarCompiler

VOCAB, EOS = 49152 + 40, [0, 2]


@pytest.fixture(scope="module")
def grammars(smol):
    return GrammarCompiler(smol, VOCAB, EOS)


def allowed(grammar):
    mask = grammar.mask()
    assert (mask.dtype, mask.shape) == (np.uint32, (-(-VOCAB // 32),))
    return np.flatnonzero(np.unpackbits(mask.view(np.uint8), bitorder="little")).tolist()


def random_texts(smol, grammars, **form):
    start, rng = grammars.compile(StructuredOutputsParams(**form)), np.random.default_rng(0)
    for _ in range(20):
        grammar, tokens = start.copy(), []
        while (token := rng.choice(allowed(grammar))) not in EOS:
            grammar.accept(token)
            tokens.append(token)
        yield smol.decode(tokens, skip_special_tokens=False)


def test_any_allowed_path_matches_the_form(smol, grammars):
    choices = ["yes", 'a "b"\n', "a|b.*", "🦜"]
    assert set(random_texts(smol, grammars, choice=choices)) == set(choices)
    pattern = r"[a-c]{2}-\d{1,3}"
    assert all(re.fullmatch(pattern, t) for t in random_texts(smol, grammars, regex=pattern))
    schema = {
        "type": "object",
        "properties": {"age": {"type": "integer", "minimum": 3, "maximum": 40}},
        "required": ["age"],
        "additionalProperties": False,
    }
    assert all(3 <= json.loads(t)["age"] <= 40 for t in random_texts(smol, grammars, json=schema))


def test_only_eos_may_follow_a_complete_text(smol, grammars):
    grammar = grammars.compile(StructuredOutputsParams(json_object=True))
    for token in smol.encode('{"a": [1, "x"]}'):
        assert token in allowed(grammar)
        assert not set(EOS) & set(allowed(grammar))
        assert max(allowed(grammar)) < smol.size
        grammar.accept(token)
    assert allowed(grammar) == EOS


def test_a_forbidden_token_leaves_nothing_allowed(grammars):
    grammar = grammars.compile(StructuredOutputsParams(regex="[0-9]+"))
    grammar.accept(7042)
    assert allowed(grammar) == []


@pytest.mark.parametrize(
    "form",
    [
        {"regex": "("},
        {"json": {"type": "nothing"}},
        {"json": {"type": "integer", "minimum": 2, "maximum": 1}},
        {"json": {"$ref": "#/$defs/missing"}},
        {"json": {"type": "array", "uniqueItems": True}},
    ],
)
def test_a_bad_form_is_refused(grammars, form):
    with pytest.raises(ValueError, match="structured_outputs"):
        grammars.compile(StructuredOutputsParams(**form))
