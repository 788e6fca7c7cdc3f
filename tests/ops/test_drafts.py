import jax
import numpy as np
import pytest

from jaxserve.ops.sampling.drafts import NO_DRAFT, REJECTED, check, propose


def drafts(texts, families=None, is_last=None, shortest=1, longest=4):
    padded = np.array([[-1] * (12 - len(text)) + text for text in texts], np.int32)
    families = np.array(families or [1] * len(texts))
    is_last = np.array(is_last or [True] * len(texts))
    return jax.jit(propose, static_argnums=(3, 4, 5))(
        padded, families, is_last, 3, shortest, longest
    ).tolist()


def test_a_draw_counts_only_after_right_drafts():
    slots = np.array([4, 2, 7, 4, 4, 2, 2])
    positions = np.array([10, 3, 5, 11, 12, 4, 5])
    tokens = np.array([1, 2, 3, 4, 5, 6, 7])
    expected = np.array([1, 9, NO_DRAFT, 4, NO_DRAFT, 6, NO_DRAFT])
    verdict = check(tokens, expected, slots, positions)
    assert verdict.tokens.tolist() == [1, 2, 3, 4, 5, REJECTED, REJECTED]
    assert np.flatnonzero(verdict.is_last).tolist() == [1, 2, 4]
    assert verdict.accepted[verdict.is_last].tolist() == [0, 0, 2]


@pytest.mark.parametrize(
    "text, options, expected",
    [
        ([1, 2, 3, 4, 5, 2, 6, 7, 8, 1, 2], {}, [3, 4, 5]),  # the longest match
        ([1, 2, 3, 4, 5, 2, 6, 7, 8, 1, 2], dict(longest=1), [6, 7, 8]),  # the latest
        ([5, 1, 2, 1], {}, [2, 1, 2]),  # a loop
        ([2, 3, 4, 5, 2], dict(shortest=2), [2, 2, 2]),  # no match
    ],
)
def test_drafts_follow_the_best_match(text, options, expected):
    assert drafts([text], **options) == [expected]


def test_only_siblings_lend_their_text():
    texts = [[7, 1, 2], [1, 2, 3, 4, 5], [7, 1, 2, 9, 9, 9]]
    assert drafts(texts)[0] == [9, 9, 9]
    assert drafts(texts, families=[1, 1, 2])[0] == [3, 4, 5]
    assert drafts(texts, is_last=[True, True, False])[0] == [3, 4, 5]
    assert drafts(texts, families=[1, 2, 2])[0] == [2, 2, 2]
