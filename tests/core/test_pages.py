"""Corners of the page pool that random traffic seldom reaches."""

import pytest

from jaxserve.core.pages import PagePool


def leased(pool, length):
    lease = pool.open()
    assert pool.extend(lease, length)
    return lease


def test_a_copy_of_a_copy_in_one_step_reads_the_original():
    pool = PagePool(8, 4)
    first = leased(pool, 1)
    second = pool.fork(first, 1)
    assert pool.extend(second, 2)
    third = pool.fork(second, 1)
    assert pool.extend(third, 2)
    assert pool.take_copies() == dict.fromkeys([*second.pages, *third.pages], first.pages[0])


def test_a_listed_page_leaves_the_cache_before_a_fork_overwrites_it():
    pool = PagePool(8, 4)
    parent = leased(pool, 4)
    child, (page,) = pool.fork(parent, 2), parent.pages
    pool.cache.add(b"parent", page)
    pool.close(parent)
    assert pool.extend(child, 3) and list(child.pages) == [page]
    assert pool.cache.get(b"parent") is None


def test_an_extension_that_does_not_fit_changes_nothing():
    pool = PagePool(3, 4)
    parent = leased(pool, 6)
    child = pool.fork(parent, 6)
    assert not pool.extend(child, 9)  # a copy and a new page, with one page free
    assert (child.pages, child.length, pool.available) == (parent.pages, 6, 1)
    assert pool.take_copies() == {}
    pool.audit([parent, child])


def test_cached_pages_are_reused_from_the_end_of_a_prefix():
    pool = PagePool(3, 4)
    lease, keys = leased(pool, 12), [b"a", b"ab", b"abc"]
    for key, page in zip(keys, lease.pages, strict=True):
        pool.cache.add(key, page)
    pool.close(lease)
    leased(pool, 1)
    assert [pool.cache.get(key) is not None for key in keys] == [True, True, False]


def test_the_audit_notices_a_lost_lease():
    pool = PagePool(3, 4)
    leased(pool, 1)
    with pytest.raises(AssertionError):
        pool.audit([])
