import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from qwen3next_ggml._engine.branch import common_prefix
from qwen3next_ggml._engine.checkpoints import RECENT, Checkpoint, thinned, with_room

quick = settings(derandomize=True, database=None, deadline=None)


def widest_gap(checkpoints, *end):
    positions = [0, *(checkpoint.position for checkpoint in checkpoints), *end]
    return max(b - a for a, b in itertools.pairwise(positions))


def test_a_full_budget_keeps_them_spread_over_the_longest_context():
    capacity, interval = 13, 2048  # 1 GiB of the 80B model's states
    kept = ()
    for length in range(interval, 262_144 + 1, interval):
        kept = (*with_room(kept, capacity, length), Checkpoint(length, None))
        assert len(kept) <= capacity
        assert widest_gap(kept) <= max(interval, 2 * length / (capacity - RECENT + 1))
    recent = [checkpoint.position for checkpoint in kept[-RECENT:]]
    assert recent == [length - n * interval for n in reversed(range(RECENT))]


@quick
@given(st.lists(st.integers(1, 50), min_size=2), st.sets(st.integers(0, 500)))
def test_thinning_keeps_the_marks_and_the_interval(gaps, marks):
    *positions, length = itertools.accumulate(gaps)
    kept = thinned(tuple(Checkpoint(at, None) for at in positions), marks, length, 50)
    assert marks & set(positions) <= {checkpoint.position for checkpoint in kept}
    assert widest_gap(kept, length) <= 50
    assert len([c for c in kept if c.position not in marks]) <= 2 * length / 50


@quick
@given(st.integers(0, 300), st.integers(0, 40), st.integers(0, 40), st.floats(0, 1))
def test_common_prefixes(shared, a, b, known):
    start = list(range(shared))
    assert common_prefix(start + [1] * a, start + [2] * b, int(known * shared)) == shared
