"""Whatever is done to a session, it gives the logits of a fresh one with the same tokens."""

import contextlib
import random
import sys
from pathlib import Path

import pytest

import qwen3next_ggml as qn

from ..models import LIGHT, make_steady_model, random_tokens
from ..sessions import assert_holds

N_CTX = 96
PACKAGE = str(Path(qn.__file__).parent)


@pytest.fixture(scope="module")
def light_path(tmp_path_factory):
    return make_steady_model(tmp_path_factory.mktemp("model") / "light.gguf", **LIGHT)


@contextlib.contextmanager
def ctrl_c_at_line(count):
    """Interrupts the block once it has run that many of the package's lines."""

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_code.co_filename.startswith(PACKAGE):
            return None
        count -= event == "line"
        if count < 0:
            raise KeyboardInterrupt
        return trace

    previous = sys.gettrace()
    with contextlib.suppress(KeyboardInterrupt):
        sys.settrace(trace)
        try:
            yield
        finally:
            sys.settrace(previous)


def choose_action(rng, session, path, saved):
    """Returns a call, and the tokens that the session holds after it."""
    held = session.tokens
    room = N_CTX - 2 - len(held)
    kept = held[: rng.randint(0, len(held))]
    match rng.choice(["eval", "decode", "rewind", "prompt", "save", "load"]):
        case "eval" if room > 0:
            new = random_tokens(rng.randint(1, min(room, 40)), rng.getrandbits(32))
            return lambda: session.eval(new), held + new
        case "decode" if room > 0:
            new = random_tokens(min(room, 8), rng.getrandbits(32))
            return lambda: [session.eval([token]) for token in new], held + new
        case "prompt":
            prompt = kept[: N_CTX - 12] + random_tokens(rng.randint(1, 10), rng.getrandbits(32))
            return lambda: session.generate(prompt, max_tokens=1), prompt
        case "save":
            return lambda: session.save(path, held), held
        case "load" if saved is not None:
            return lambda: session.load(path), saved
        case _:
            return lambda: session.rewind(len(kept)), kept


@pytest.mark.parametrize("seed", range(6))
def test_any_history_gives_a_fresh_sessions_logits(device_model, tmp_path, seed):
    rng, path = random.Random(seed), tmp_path / "a.session"
    capacity = [0, 1, 2, 3, 6, 100][seed]
    session = device_model.session(
        N_CTX,
        rng.choice([5, 16]),
        checkpoint_bytes=capacity * device_model.info.state_bytes,
        checkpoint_interval=rng.choice([3, 10]),
    )
    for _ in range(50):
        before = session.tokens
        saved = device_model.session(N_CTX).load(path) if path.exists() else None
        action, after = choose_action(rng, session, path, saved)
        if rng.random() < 0.5:
            with ctrl_c_at_line(rng.randrange(600)):
                action()
            now = session.tokens
            assert now in (before[: len(now)], after[: len(now)])
            after = now
        else:
            action()
        assert session.tokens == after
        assert len(session.checkpoints) <= capacity
        if rng.random() < 0.6 and len(after) < N_CTX:
            assert_holds(device_model, session, after)
