"""Whatever requests come, under a tight budget, every row of logits is a fresh sequence's."""

import itertools
import random

import pytest

from qwen3next_ggml import _native
from qwen3next_ggml._engine import budgets
from qwen3next_ggml._engine.drafts import Costs

from ..models import random_tokens
from ..sessions import assert_holds, assert_replies_match

OPTIONS = {"logprobs": 6, "ignore_eos": True, "temperature": 0}


class World:
    def __init__(self, model, seed, path):
        self.model, self.rng, self.path = model, random.Random(seed), path
        self.texts = [random_tokens(250, seed)]
        self.sessions = [model.session(checkpoint_interval=50) for _ in range(2)]
        self.streams, self.finished = [], []

    def new_prompt(self):
        """An earlier text, continued or edited. Its repeats make drafts, most of them wrong."""
        rng = self.rng
        text = rng.choice(self.texts)[:400]
        kept = text[: rng.choice([len(text), rng.randint(0, len(text))])]
        new = random_tokens(rng.randint(1, 30), rng.getrandbits(32))
        self.texts.append(prompt := kept + new + kept[:12])
        return prompt

    def note(self, prompt, reply):
        self.finished.append((prompt, reply))
        self.texts.append(prompt + reply.tokens)

    def generate(self):
        source, prompt = self.rng.choice([self.model, *self.sessions]), self.new_prompt()
        self.note(prompt, source.generate(prompt, max_tokens=self.rng.randint(1, 12), **OPTIONS))

    def batch(self):
        prompts = [self.new_prompt() for _ in range(self.rng.randint(2, 5))]
        results = self.model.iter_batch(prompts, max_tokens=8, **OPTIONS)
        for _ in range(self.rng.randint(1, len(prompts))):
            index, reply = next(results)
            self.note(prompts[index], reply)

    def start_stream(self):
        prompt = self.new_prompt()
        self.streams.append((prompt, stream := self.model.stream(prompt, max_tokens=12, **OPTIONS)))
        next(stream.events())

    def end_stream(self):
        if self.streams:
            prompt, stream = self.streams.pop(self.rng.randrange(len(self.streams)))
            list(stream) if self.rng.random() < 0.5 else stream.close()
            self.note(prompt, stream.reply)

    def rewind(self):
        session = self.rng.choice(self.sessions)
        kept = session.tokens[: self.rng.randint(0, len(session.tokens))]
        session.rewind(len(kept))
        assert_holds(self.model, session, kept)

    def save_and_load(self):
        source, target = self.rng.sample(self.sessions, 2)
        source.save(self.path)
        target.load(self.path)
        assert_holds(self.model, target, source.tokens)


ACTIONS = ["generate", "batch", "start_stream", "end_stream", "rewind", "save_and_load"]


@pytest.mark.parametrize(
    ("seed", "kernels"), [(0, "auto"), (1, "auto"), (2, "auto"), (3, "portable")]
)
def test_any_history(open_tiny, device, kernels, seed, tmp_path):
    info = open_tiny().info
    page = 256 * info.kv_bytes_per_token
    model = open_tiny(
        device,
        pool_bytes=4 * info.state_bytes + 6 * page,
        kernels=kernels,
        cache_bytes=[3, 8, 30, 12][seed] * page,
        n_ubatch=64,
        n_parallel=3,
    )
    model._drafts.costs = Costs(0, 0.02, 0)  # as if it were large
    world = World(model, seed, tmp_path / "a.session")
    for _ in range(50):
        getattr(world, world.rng.choice(ACTIONS))()
    prompts, replies = zip(*world.finished, strict=True)
    assert sum(reply.timings.cached_tokens for reply in replies) > 0
    assert sum(reply.timings.drafted_tokens for reply in replies) > 0
    assert_replies_match(model, prompts, replies)


@pytest.mark.parametrize("seed", range(12))
def test_every_reply_ends_when_ram_is_full(open_tiny, monkeypatch, seed):
    """Streams that rest, and batches whose prompts do not all fit beside them."""
    monkeypatch.setattr(budgets, "available_ram", lambda: 0)
    model, rng = open_tiny(n_ctx=1024, n_ubatch=32, n_parallel=8), random.Random(seed)
    step, attempts = _native.Context.eval, itertools.count()

    def bounded(*arguments):
        assert next(attempts) < 20_000, "steps keep failing"
        return step(*arguments)

    def prompts(count):
        return [
            random_tokens(rng.choice([245, 250, 500, 900]), rng.getrandbits(32))
            for _ in range(count)
        ]

    monkeypatch.setattr(_native.Context, "eval", bounded)
    streams = [model.stream(prompt, max_tokens=30, **OPTIONS) for prompt in prompts(2)]
    for stream in streams:
        next(stream.events())
    replies = model.generate_batch(batch := prompts(8), max_tokens=30, **OPTIONS)
    assert_replies_match(model, batch, replies)
    for stream in streams:
        list(stream)
        assert len(stream.reply.tokens) == 30
