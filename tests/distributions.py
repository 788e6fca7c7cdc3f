"""What the sampling options mean, written plainly with a full sort in float64."""

import numpy as np


def filtered(logits, temperature=1.0, top_k=0, top_p=1.0, min_p=0.0):
    """The probabilities that a token is drawn from: transformers' filters, in its order."""
    logits = np.asarray(logits, np.float64)
    weights = np.exp((logits - logits.max()) / temperature)
    order = np.argsort(-weights)
    if top_k:
        weights[order[top_k:]] = 0
    ahead = (np.cumsum(weights[order]) - weights[order]) / weights.sum()
    if top_p < 1:
        weights[order[ahead >= top_p]] = 0
    weights[weights < min_p] = 0
    return weights / weights.sum()


def assert_drawn_from(tokens, probabilities):
    """No token is impossible, and a chi-squared test finds nothing odd in the frequencies."""
    from scipy import stats

    counts = np.bincount(tokens, minlength=len(probabilities))
    assert not counts[probabilities == 0].any(), "a filtered token was drawn"
    expected = probabilities * len(tokens)
    rare = (expected > 0) & (expected < 5)
    cells = [*zip(counts[expected >= 5], expected[expected >= 5], strict=True)]
    cells += [(counts[rare].sum(), expected[rare].sum())] if rare.any() else []
    assert len(cells) > 1, "the test could not fail"
    assert stats.chisquare(*zip(*cells, strict=True)).pvalue > 1e-4
