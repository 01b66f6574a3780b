"""When a stream's text reaches the event loop."""

import asyncio
import string
import threading
import time

import qwen3next_ggml as qn
from qwen3next_ggml import _native
from qwen3next_ggml._engine.events import Piece
from qwen3next_ggml.server.worker import CHUNK_SECONDS, Job, Worker

from .running import PATIENCE


def test_a_slow_steps_token_is_read_during_the_next(scripted_path, monkeypatch):
    step, has_read, text = _native.Context.eval, threading.Semaphore(), ""

    def slow_step(*arguments):
        assert has_read.acquire(timeout=PATIENCE)
        time.sleep(2 * CHUNK_SECONDS)
        return step(*arguments)

    async def follow(worker, job):
        nonlocal text
        worker.submit(job)
        while not job.ended:
            await asyncio.wait_for(job.changed.wait(), PATIENCE)
            job.changed.clear()
            for event in worker.take_events(job.generations[0]):
                if isinstance(event, Piece):
                    text += event.text
                    has_read.release()

    with qn.Model(scripted_path, "cpu", n_threads=1, draft="none") as model:
        monkeypatch.setattr(_native.Context, "eval", slow_step)
        worker = Worker(model, max_queue=0)
        job = Job([model.prepare("a", temperature=0, max_tokens=10)], streamed=True)
        with worker:
            asyncio.run(follow(worker, job))
    assert (text, job.error) == (string.ascii_lowercase[1:11], None)
