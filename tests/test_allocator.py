import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from paging import FP8

import attnkit


def pool_of(pages, page_size=4, layers=2, dtype=torch.float32):
    caches = [attnkit.PagedKVCache.allocate(pages, page_size, 1, 1, dtype=dtype) for _ in range(layers)]
    return attnkit.PageAllocator(caches), caches


def grow(pool, caches, tokens):
    """`tokens` holds each sequence's new values."""
    slots = pool.append({sequence: len(values) for sequence, values in tokens.items()})
    x = torch.tensor([value for values in tokens.values() for value in values], dtype=torch.float32).view(-1, 1, 1)
    for cache in caches:
        cache.write(x, -x, slots)


def stored(pool, caches, sequence):
    (pages,), (length,) = pool.tables([sequence])
    sides = [x.float()[pages.long()].flatten()[:length] for cache in caches for x in (cache.key, -cache.value.float())]
    assert all(torch.equal(side, sides[0]) for side in sides)
    return sides[0].tolist()


@pytest.mark.parametrize("dtype", [torch.float32, FP8[0]], ids=str)
def test_a_fork_shares_pages_until_one_is_written(dtype):
    pool, caches = pool_of(3, dtype=dtype)
    parent = pool.allocate()
    grow(pool, caches, {parent: [1, 2, 3, 4, 5, 6]})
    child = pool.fork(parent)
    assert pool.free_pages == 1
    grow(pool, caches, {parent: [7], child: [8, 9]})
    assert stored(pool, caches, parent) == [1, 2, 3, 4, 5, 6, 7]
    assert stored(pool, caches, child) == [1, 2, 3, 4, 5, 6, 8, 9]
    table, lens = pool.tables([parent, child], max_pages=3)
    assert table[0, 0] == table[1, 0] and table[:, 2].tolist() == [-1, -1] and lens.tolist() == [7, 8]


def test_out_of_pages_leaves_every_sequence_intact():
    pool, caches = pool_of(3)
    first, second = pool.allocate(), pool.allocate()
    grow(pool, caches, {first: [1, 2, 3], second: [4]})
    with pytest.raises(attnkit.OutOfPages, match="2 more pages are needed and 1 are free"):
        pool.append({first: 2, second: 4})
    assert (stored(pool, caches, first), stored(pool, caches, second), pool.free_pages) == ([1, 2, 3], [4], 1)


@settings(max_examples=150, deadline=None, derandomize=True, database=None)
@given(st.lists(st.tuples(st.sampled_from("aagggftx"), st.integers(0, 99), st.integers(0, 9)), max_size=30))
def test_it_acts_as_lists_do(actions):
    pool, caches = pool_of(8)
    lists, values = {}, iter(range(1, 10**6))
    for action, pick, n in actions:
        if action == "a" or not lists:
            lists[pool.allocate()] = []
            continue
        sequence = list(lists)[pick % len(lists)]
        if action == "g":
            new = {each: [next(values) for _ in range(n)] for each in list(lists)[pick % len(lists) :][:3]}
            try:
                grow(pool, caches, new)
                lists |= {each: lists[each] + added for each, added in new.items()}
            except attnkit.OutOfPages:
                pass
        elif action == "f":
            lists[pool.fork(sequence)] = lists[sequence]
        elif action == "t":
            lists[sequence] = lists[sequence][:n]
            pool.truncate(sequence, len(lists[sequence]))
        else:
            pool.free(sequence)
            del lists[sequence]
        assert {each: stored(pool, caches, each) for each in lists} == lists
        assert pool.free_pages == 8 - len(set(pool.tables(lists)[0].flatten().tolist()) - {-1})


def test_mistakes_are_named():
    pool, caches = pool_of(4)
    sequence, freed = pool.allocate(), pool.allocate()
    pool.free(freed)
    pool.append({sequence: 5})
    for call, error, message in [
        (lambda: pool.free(freed), KeyError, "has been freed"),
        (lambda: pool.append({sequence: 1, freed: 1}), KeyError, "has been freed"),
        (lambda: pool.append({sequence: -1}), ValueError, "0 or more; got -1"),
        (lambda: pool.append(sequence), TypeError, "dict of sequence id to count"),
        (lambda: pool.truncate(sequence, 6), ValueError, "at most the sequence's, 5"),
        (lambda: pool.tables([sequence], 1), ValueError, "has 2 pages; got 1"),
        (lambda: attnkit.PageAllocator(4), TypeError, "must be a PagedKVCache"),
        (lambda: attnkit.PageAllocator([*caches, *pool_of(5)[1]]), ValueError, r"same \(pages, page_size\)"),
    ]:
        with pytest.raises(error, match=message):
            call()
    assert pool.tables([sequence])[1].tolist() == [5]
