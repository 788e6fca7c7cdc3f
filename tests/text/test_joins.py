"""Scored tokens spell the context and then the continuation, wherever the join is."""

import random
from types import SimpleNamespace

import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from jaxserve.engine.scoring import continuation_prompts
from jaxserve.text.codec import Codec
from jaxserve.validation import check_token_ids
from tests.text.conftest import save_tokenizer

PIECES = ["hi", "h", "i", " ", "  ", "a", " the", "re", "\n", ".", "12", "é", "🦜", "한"]


def scored(codec, context, continuation):
    intake = SimpleNamespace(
        codec=lambda _: codec, token_ids=lambda field, ids: check_token_ids(field, ids, codec.size)
    )
    (prompt,), (start,) = continuation_prompts(intake, [context], [continuation])
    return prompt["prompt_token_ids"][:start], prompt["prompt_token_ids"][start:]


@pytest.fixture(scope="module")
def metaspace(pieces, tmp_path_factory):
    """SentencePiece as transformers builds it for Llama 2 and Mistral 7B."""
    tokenizer = Tokenizer.from_str(pieces.pipeline.to_str())
    tokenizer.normalizer = None
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    return Codec.load(save_tokenizer(tokenizer, tmp_path_factory.mktemp("metaspace")))


@pytest.mark.parametrize("name", ["smol", "pieces", "metaspace"])
def test_the_tokens_spell_both_texts(request, name):
    codec = request.getfixturevalue(name)
    rng = random.Random(0)
    for _ in range(200):
        context, continuation = ("".join(rng.choices(PIECES, k=rng.randint(1, 4))) for _ in "ab")
        whole = codec.encode(context + continuation)
        for given in (context, codec.encode(context)):
            before, after = scored(codec, given, continuation)
            assert before == codec.encode(context)
            assert b"".join(codec.token_bytes()[token] for token in after) == continuation.encode()
            if given is context and whole[: len(before)] == before:
                assert before + after == whole


def test_a_context_gets_bos_but_no_eos_and_a_word_is_not_split(tmp_path):
    vocab = {"<s>": 0, "</s>": 1, "<unk>": 2, "a": 3, "b": 4, "ab": 5}
    tokenizer = Tokenizer(models.WordLevel(vocab, unk_token="<unk>"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    ends = [("<s>", 0), ("</s>", 1)]
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=ends)
    codec = Codec.load(save_tokenizer(tokenizer, tmp_path))
    assert scored(codec, "a", " b") == ([0, 3], [4])
    with pytest.raises(ValueError, match="cannot split"):
        scored(codec, "a", "b")
