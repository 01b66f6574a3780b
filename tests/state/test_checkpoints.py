import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from qwen3next_ggml._engine.checkpoints import RECENT, Checkpoints


@settings(derandomize=True, database=None, deadline=None)
@given(st.integers(0, 200), st.lists(st.integers(-300, 100), max_size=100))
def test_memory_stays_within_the_budget(budget, moves):
    checkpoints, buffers, position = Checkpoints(10, budget), {}, 0
    for move in moves:
        position = max(position + move, 0)
        checkpoints.drop_after(position)
        checkpoints.add(position, lambda state, value=position % 256: state.fill(value))
        buffers |= {id(state): state for _, state in checkpoints.kept}
        assert sum(state.nbytes for state in buffers.values()) <= budget
        assert all(state[0] == at % 256 and at <= position for at, state in checkpoints.kept)


def test_thinning_keeps_them_spread_over_the_longest_context():
    capacity, interval = 13, 2048  # 1 GiB of the 80B model's states
    checkpoints = Checkpoints(1, capacity)
    for length in range(interval, 262_144 + 1, interval):
        checkpoints.add(length, lambda state: None)
        positions = [0, *(position for position, _ in checkpoints.kept)]
        widest = max(b - a for a, b in itertools.pairwise(positions))
        assert widest <= max(interval, 2 * length / (capacity - RECENT + 1))
    assert positions[-RECENT:] == [length - n * interval for n in reversed(range(RECENT))]
