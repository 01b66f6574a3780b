"""Many clients at once, and the benchmark that drives them."""

import json
import random
import string
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

import qwen3next_ggml as qn
from qwen3next_ggml.cli import main

from .running import Server, frames
from .scripted import ANNOUNCEMENT, ANSWER


def crowd(server, n_clients, cases):
    """Streams each case's messages, and leaves a fifth of the streams after their first chunk.

    Returns the cases whose answer was not the one that they expect.
    """

    def ask(number):
        messages, expected = cases[number]
        body = {"messages": messages, "stream": True, "temperature": 0, "max_tokens": 100}
        with server.open("/v1/chat/completions", body) as response:
            assert response.status == 200
            deltas = (frame["choices"][0]["delta"] for frame in frames(response))
            if number % 5 == 0:
                next(deltas)
                return None
            answer = "".join(delta.get("content", "") for delta in deltas)
        return None if answer.startswith(expected) else (expected, answer)

    with ThreadPoolExecutor(n_clients) as pool:
        wrong = list(filter(None, pool.map(ask, range(len(cases)))))
    server.wait_for_requests(running=0)
    return wrong


def test_every_client_gets_its_own_answer(server):
    hi = {"role": "user", "content": "Hi"}
    cases = [([hi], ANNOUNCEMENT), ([hi, {"role": "tool", "content": "7"}], ANSWER)] * 25
    cases += [
        ([hi, {"role": "assistant", "content": letter}], string.ascii_lowercase[index + 1 :])
        for index, letter in enumerate(string.ascii_lowercase[:20])
    ]
    random.Random(0).shuffle(cases)
    assert not crowd(server, 32, cases)


@pytest.mark.slow
def test_memory_is_flat_over_5000_requests(agent_path, tmp_path):
    rng = random.Random(0)
    words = ("red", "green", "blue", "file", "name", "path", "value", "count", "line", "text")
    known = []
    with qn.Model(agent_path, "cpu", n_threads=1, draft="none", cache_bytes=0) as model:
        while len(known) < 1000:
            messages = [{"role": "user", "content": f"Repeat: {' '.join(rng.sample(words, 4))}"}]
            alone = model.chat(messages, temperature=0, max_tokens=100, logprobs=0)
            if min(token.logprob for token in alone.logprobs) > -0.5:  # no tie for rounding to flip
                known.append((messages, alone.content))
    assert len({answer for _, answer in known}) > 800
    cases = rng.choices(known, k=5000)
    sizes = []
    with Server(agent_path, tmp_path / "log", "-c", "4096", "--cache-ram", "64") as server:
        for start in range(0, len(cases), 500):
            assert not crowd(server, 64, cases[start : start + 500])
            sizes.append(psutil.Process(server.process.pid).memory_info().rss >> 20)
    print("MiB after each 500 requests:", sizes)
    assert max(sizes[5:]) <= max(sizes[:5]) + 8  # the cache fills, and the heap settles, early


@pytest.mark.parametrize("api", ["completions", "chat"])
def test_bench_counts_what_the_server_made(server, api, capsys):
    before = server.metric("tokens_predicted_total")
    flags = ["-npl", "3", "-p", "100", "-n", "20", "-r", "2", "--no-warmup", "--long-prompt", "300"]
    flags += ["--api", api, "--api-key", "SECRET", "-o", "jsonl", "-oe", "md"]
    assert main(["bench", "--serve", server.url, *flags]) == 0
    output = capsys.readouterr()
    row = json.loads(output.out)
    assert (row["server"], row["model"]) == ("qwen3next-ggml", "script")
    assert row["generated_tokens"] == 3 * 20 * 2
    assert row["prompt_tokens"] == pytest.approx(
        3 * 100 * 2, rel=0 if api == "completions" else 0.1
    )
    others = 2 + 2 * (api == "chat")  # the long prompts, and the samples of words
    assert server.metric("tokens_predicted_total") == before + row["generated_tokens"] + others
    assert 0 < row["ttft_p50_ms"] <= row["ttft_p99_ms"]
    assert 0 < row["gap_p50_ms"] <= row["gap_max_ms"]
    assert "pp100+tg20" in output.err
    assert "SECRET" not in output.out


def test_bench_reports_a_refusal(server, capsys):
    assert main(["bench", "--serve", server.url, "-npl", "2", "-p", "5000"]) == 2
    assert "maximum context length" in capsys.readouterr().err
