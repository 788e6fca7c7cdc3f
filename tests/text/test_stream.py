import random

import numpy as np
import pytest

from jaxserve.text.stream import TextStream

COUNT = [2531, 28, 2976, 28, 4962, 28, 4475, 28]  # " five, six, seven, eight,"
PARROT = [10813, 116, 246]


def run(stream, tokens):
    """The text after each token and after the end, and the stop string."""
    texts, matched = [], None
    for token in tokens:
        matched = stream.push(token)
        texts.append(stream.text)
        if matched:
            break
    stream.finish()
    assert all(stream.text.startswith(text) for text in texts)
    return [*texts, stream.text], matched


@pytest.mark.parametrize("skip", [True, False])
@pytest.mark.parametrize("name", ["smol", "words"])
def test_any_tokens_add_up_to_the_one_shot_decoding(request, name, skip):
    codec, rng = request.getfixturevalue(name), random.Random(0)
    for _ in range(300):
        # The low ids of a byte-level vocabulary are its special tokens and lone bytes.
        tokens = [rng.randrange(rng.choice([4, 260, codec.size + 9])) for _ in range(20)]
        pushed, extended = (TextStream(codec, [], skip_special_tokens=skip) for _ in range(2))
        extended.extend(np.array(tokens))
        extended.finish()
        assert run(pushed, tokens)[0][-1] == extended.text == codec.decode(tokens, skip)


def test_every_token_has_the_text_that_the_tokenizer_gives_it(smol):
    assert all(smol.token_text(t) == smol.decode([t], False) for t in range(smol.size))


def test_a_leading_space_is_dropped_only_at_the_very_start(pieces):
    tokens = pieces.encode("hi  a 🦜é hi")
    for cut in (0, 1, 2):
        prompt = [0, *tokens[:cut]]
        texts, _ = run(TextStream(pieces, prompt), tokens[cut:])
        assert pieces.decode(prompt) + texts[-1] == "hi  a 🦜é hi"
        assert not any("\ufffd" in text for text in texts)


def test_half_a_character_is_held_until_the_end(smol):
    assert run(TextStream(smol, PARROT), PARROT * 2)[0] == ["", "", *["🦜"] * 3, "🦜🦜", "🦜🦜"]
    assert run(TextStream(smol, PARROT), (PARROT * 2)[:4])[0][-2:] == ["🦜", "🦜\ufffd"]


def test_the_start_of_a_stop_string_is_never_shown(smol):
    texts, matched = run(TextStream(smol, [1], stop=["six, sev"]), COUNT)
    assert (texts[-1], matched) == (" five, ", "six, sev")
    texts, matched = run(TextStream(smol, [1], stop=["six, X"]), COUNT[:4])
    assert (texts[-2:], matched) == ([" five, ", " five, six,"], None)
    texts, _ = run(TextStream(smol, [1], stop=["six, sev"], include_stop=True), COUNT)
    assert texts[-1] == " five, six, sev"


def test_the_text_ends_before_the_first_stop_string(smol):
    rng = random.Random(1)
    for _ in range(500):
        stops = ["".join(rng.choices("ab ", k=rng.randint(1, 5))) for _ in range(2)]
        tokens = smol.encode("".join(rng.choices("ab ", k=20)))
        texts, matched = run(TextStream(smol, [1], stop=stops), tokens)
        seen = smol.decode(tokens[: len(texts) - 1])
        assert texts[-1] == min((seen.split(stop)[0] for stop in stops), key=len)
        assert (matched is None) == (texts[-1] == seen)


def test_a_stop_string_that_came_too_early_does_not_count_later(smol):
    stream = TextStream(smol, [1], stop=[","])
    assert [stream.push(t, may_stop=i > 1) for i, t in enumerate(COUNT[:4])] == [None] * 3 + [","]
    assert stream.text == " five, six"


def test_a_copy_goes_its_own_way(smol):
    stream = TextStream(smol, [1])
    stream.extend(PARROT[:2])
    other = stream.copy()
    other.push(PARROT[2])
    stream.push(7042)
    assert (stream.text, other.text) == ("\ufffd Paris", "🦜")
