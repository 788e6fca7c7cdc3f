"""Which pages a sequence takes from the prefix cache, and which it adds."""

from __future__ import annotations

from jaxserve.core.pages import Lease, PagePool
from jaxserve.core.prefix_cache import CachedPage
from jaxserve.core.request import Sequence


def cached_pages(pool: PagePool, seq: Sequence) -> list[CachedPage]:
    """The longest run of cached pages that leaves the sequence a token to compute."""
    page_size = pool.page_size
    seq.prompt.name_pages(page_size)
    scores = seq.prompt.scores
    if scores and scores.planned == seq.prompt.length:
        scores = None
    hits = []
    for page in range(min(_final_tokens(seq), seq.length - 1) // page_size):
        hit = pool.cache.get(seq.page_key(page, page_size))
        if hit is None or (scores and scores.lacks(page) and not scores.can_borrow(hit.scores)):
            break
        hits.append(hit)
    return hits[: pool.resumable([hit.page for hit in hits])]


def open_on_cache(pool: PagePool, seq: Sequence, hits: list[CachedPage]) -> Lease:
    """A lease on these pages. The sequence takes their scores, and counts them as computed."""
    lease = pool.open(hit.page for hit in hits)
    seq.computed = lease.length
    scores = seq.prompt.scores
    if scores and scores.planned < seq.prompt.length:
        for page, hit in enumerate(hits):
            if scores.lacks(page) and hit.scores is not None:
                scores.borrow(page, hit.scores)
        # Scoring a token takes the hidden state before it, which no page holds.
        seq.computed = min(seq.computed, scores.planned - 1)
    return lease


def offer_pages(pool: PagePool, seq: Sequence) -> None:
    """Offers full pages to the cache as soon as they are planned.

    Each layer writes all its keys before it reads any, so a sequence admitted later in this
    same step can use them already.
    """
    assert seq.lease
    page_size = pool.page_size
    prompt = seq.prompt
    full = min(seq.computed, _final_tokens(seq)) // page_size
    for page in range(seq.offered_pages, full):
        scores = None
        if prompt.scores and page < len(prompt.keys):
            scores = prompt.scores.blocks[page]
        pool.offer(seq.page_key(page, page_size), seq.lease.pages[page], scores)
        seq.offered_pages = page + 1


def _final_tokens(seq: Sequence) -> int:
    """Tokens that cannot change, so their pages may be cached. A beam's output can."""
    return seq.prompt.length + (0 if seq.request.beams else len(seq.output))
