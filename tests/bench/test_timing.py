"""The timed loop does llama-bench's work, and both engines really are where it puts them."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest

from qwen3next_ggml.bench.cases import Case, Effort
from qwen3next_ggml.bench.engines import PeerTimer
from qwen3next_ggml.bench.ours import OurTimer
from qwen3next_ggml.bench.timing import Timer


class Recorder(Timer):
    n_vocab = 1000

    def load(self, case):
        self.calls, self.tokens = [], []

    def open(self, case):
        return self

    def free_gpu_bytes(self):
        return 0

    def decode(self, tokens):
        self.calls.append(len(tokens))
        self.tokens += tokens.tolist()

    def generate(self, steps, stepped):
        for tokens in steps:
            self.calls.append(f"step {len(tokens)}")
            stepped()

    def snapshot(self):
        return np.arange(3, dtype=np.uint8)

    def restore(self, state):
        self.calls.append(state.tolist())

    def clear(self):
        self.calls.append("clear")

    def wait(self): ...

    def close(self): ...


def test_depth_is_reached_once_even_across_loads(tmp_path):
    case = Case("m", 1, n_prompt=50, n_gen=2, n_depth=70, n_batch=32)
    repetition = ["clear", [0, 1, 2], 32, 18, "step 1", "step 1"]
    first, second = Recorder(case, tmp_path), Recorder(case, tmp_path)
    run = first.measure(case, Effort(repetitions=2))
    assert first.calls == [32, 32, 6, *repetition * 3]
    assert (len(run.samples), len(run.steps)) == (2, 4)
    assert len(set(first.tokens)) > 0.8 * len(first.tokens)
    second.measure(case, Effort(repetitions=1, warm_up=False))
    assert second.calls == repetition


def test_each_step_advances_every_sequence_by_its_own_token(model_path, tmp_path):
    case = Case(str(model_path), 1, n_gen=4, n_seqs=3, devices=("cpu",), n_cpu_moe=0)
    steps, seen = np.arange(12, dtype=np.int32).reshape(4, 3), []
    with contextlib.closing(OurTimer(case, tmp_path, room=case).open(case)) as sequences:
        branches, length = sequences._branches, sequences.context.length
        sequences.generate(steps, lambda: seen.append([length(b.sequence) for b in branches]))
        assert [branch.tokens for branch in branches] == steps.T.tolist()
    assert seen == [[n] * 3 for n in (1, 2, 3, 4)]


@pytest.mark.parametrize("engine", ["ours", "peer"])
def test_a_restored_depth_gives_the_logits_of_the_whole_text(model_path, tmp_path, engine):
    case = Case(str(model_path), 1, n_gen=1, n_depth=40, n_seqs=2, n_ubatch=16, n_cpu_moe=0)
    if engine == "ours":
        timer = OurTimer(replace(case, devices=("cpu",)), tmp_path, room=case)
    else:
        timer = PeerTimer(replace(case, devices=("CPU",)), tmp_path)

    def logits(sequences, n_rows):
        if engine != "ours":
            return sequences.logits().copy()
        rows = np.empty((n_rows, timer.n_vocab), np.float32)
        sequences.context.read_logits(rows)
        return rows

    text = np.arange(5, 46, dtype=np.int32)
    with contextlib.closing(timer.open(case)) as sequences:
        sequences.decode(text[:-1])
        state = sequences.snapshot()
        sequences.decode(text[-1:])
        expected = logits(sequences, 1)[0]
    with contextlib.closing(timer.open(case)) as sequences:
        sequences.restore(state)
        sequences.generate(text[[[-1, -1]]], lambda: None)
        assert np.abs(logits(sequences, 2) - expected).max() < 1e-2 * np.abs(expected).max()
