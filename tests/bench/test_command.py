"""`bench` from end to end, on a small model."""

import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import llama_cpp
import pytest

from qwen3next_ggml.bench.readers import read_results
from qwen3next_ggml.cli import main

from ..models import make_model
from ..sessions import record_steps
from .results import table_rows

# compare-llama-bench.py pairs two rows only if they agree in all of these.
JOINED_ON = """
    cpu_info gpu_info backends n_gpu_layers n_cpu_moe tensor_buft_overrides model_filename
    model_type n_batch n_ubatch embeddings cpu_mask cpu_strict poll n_threads type_k type_v
    load_mode no_kv_offload split_mode main_gpu tensor_split flash_attn n_prompt n_gen n_depth
    fit_target fit_min_ctx model_size model_n_params
"""


@pytest.fixture
def bench(model_path, capsys):
    def run(flags, *more):
        common = ["-m", str(model_path), "-dev", "cpu", "-t", "1", "-r", "2"]
        status = main(["bench", *common, *flags.split(), *more])
        out, err = capsys.readouterr()
        assert status == 0, err
        return out, err

    return run


@pytest.fixture
def llama_bench(monkeypatch):
    packages = Path(llama_cpp.__file__).parents[1]
    if not (packages / "bin" / "llama-bench").exists():
        pytest.skip("llama-cpp-python was built without llama-bench")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(packages / "lib"), prepend=os.pathsep)
    return str(packages / "bin" / "llama-bench")


def test_every_combination_is_run_and_measured(bench, tmp_path):
    out, err = bench("-p 8-16*2 -n 4 -pg 8,2 -d 0,20 -npl 1,3 -o json -oe md")
    rows = json.loads(out)
    tests = [(8, 0, 1), (16, 0, 1), (0, 4, 1), (0, 4, 3), (8, 2, 1)]
    assert [(r["n_prompt"], r["n_gen"], r["n_seqs"], r["n_depth"]) for r in rows] == [
        (*test, depth) for depth in (0, 20) for test in tests
    ]
    for row in rows:
        tokens = row["n_prompt"] + row["n_gen"] * row["n_seqs"]
        speeds = [tokens * 1e9 / time for time in row["samples_ns"]]
        assert row["avg_ts"] == pytest.approx(sum(speeds) / 2)
        assert 0 < row["ttft_ms"] <= max(row["samples_ns"]) / 1e6
        assert row["peak_memory_bytes"] > row["model_size"]
    generation = rows[2]
    assert 0 < generation["latency_p50_ms"] <= generation["latency_p99_ms"]
    assert generation["gb_per_s"] == pytest.approx(
        generation["bandwidth_share"] * generation["bandwidth_gb_per_s"]
    )

    (tmp_path / "table.md").write_text(err, encoding="utf-8")
    for pasted, row in zip(read_results(tmp_path / "table.md"), rows, strict=True):
        for name in ("n_prompt", "n_gen", "n_seqs", "n_depth", "repetitions", "avg_ts"):
            assert pasted[name] == pytest.approx(row[name], abs=0.01)


def test_rows_pair_with_llama_benchs(bench, llama_bench, model_path):
    flags = "-p 8 -n 0 -o json"
    command = [llama_bench, "-m", str(model_path), "-t", "1", *flags.split()]
    (theirs,), (ours,) = json.loads(subprocess.check_output(command)), json.loads(bench(flags)[0])
    assert [ours[name] for name in JOINED_ON.split()] == [
        theirs[name] for name in JOINED_ON.split()
    ]


def test_tiers_share_a_table(bench):
    rows = table_rows(bench("-p 8 -n 0 --kernels chunked,auto")[0])
    assert [(row["kernels"], "x (" in row["gain"]) for row in rows] == [
        ("chunked", False),
        ("auto", True),
    ]


@pytest.mark.parametrize("peer", ["library", "executable"])
def test_beside_the_peer(bench, request, tmp_path, peer):
    program = [request.getfixturevalue("llama_bench")] if peer == "executable" else []
    flags = "-p 8 -n 4 -d 0,8 -npl 1,2 --rounds 1 --peer-set repack=0 -o jsonl -oe md --peer"
    out, err = bench(flags, *program)
    rows = [json.loads(line) for line in out.splitlines()]
    assert [row["engine"] for row in rows] == ["llama.cpp", "qwen3next-ggml"] * 6
    for theirs, ours, cells in zip(rows[::2], rows[1::2], table_rows(err), strict=True):
        assert ours["speedup"] == pytest.approx(ours["avg_ts"] / theirs["avg_ts"])
        assert ours["speedup_low"] < ours["speedup"] < ours["speedup_high"]
        assert cells["llama.cpp's settings"].endswith("--repack 0")

    (tmp_path / "both.jsonl").write_text(out)
    assert main(["compare", str(tmp_path / "both.jsonl")]) == 0


def test_profile(bench):
    out, err = bench("-p 16 -n 2 --profile -o json -oe md")
    for test in ("pp16", "tg2"):
        ops = {row["op"]: row for row in json.loads(out) if row["test"] == test}
        assert {"delta_net", "attention", "norm_project", "route"} <= set(ops)
        assert sum(row["share"] for row in ops.values()) == pytest.approx(1)
        assert all(ops["norm_project"][name] > 0 for name in ("us", "gb_per_s", "launches"))
        assert f"{test}, kernels auto" in err


def test_delta_rule_alone(capsys):
    flags = "--op delta_rule -dev cpu -t 1 -p 3 -r 2 --kernels chunked,auto"
    assert main(["bench", *flags.split()]) == 0
    rows = table_rows(capsys.readouterr().out)
    assert [(row["implementation"], "x (" in row["speed-up over ggml"]) for row in rows] == [
        ("ggml", False),
        ("chunked", True),
        ("auto", True),
    ]


def test_delta_rule_with_its_backward_pass(capsys):
    pytest.importorskip("transformers")
    flags = "--op delta_rule --backward -dev cpu -t 1 -p 100 -r 1 -o json"
    assert main(["bench", *flags.split()]) == 0
    theirs, ours = json.loads(capsys.readouterr().out)
    assert (theirs["implementation"], ours["implementation"]) == ("transformers", "auto")
    both = [row["forward_ms"] + row["backward_ms"] for row in (theirs, ours)]
    assert ours["speedup"] == pytest.approx(both[0] / both[1])


def test_a_bad_model_is_an_error_that_keeps_earlier_rows(model_path, tmp_path, capsys):
    models = f"{model_path},{tmp_path / 'absent.gguf'}"
    assert main(["bench", "-m", models, "-dev", "cpu", "-p", "4", "-n", "0", "-o", "json"]) == 2
    out, err = capsys.readouterr()
    assert len(json.loads(out)) == 1
    assert "absent.gguf" in err


@pytest.mark.skipif(sys.platform == "win32", reason="sends POSIX signals")
@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_run_keeps_its_finished_rows(model_path, stop):
    flags = "-dev cpu -t 1 -p 4 -n 100000 -o json -oe jsonl"
    command = [sys.executable, "-m", "qwen3next_ggml.bench", "-m", str(model_path), *flags.split()]
    with subprocess.Popen(
        command,
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # shells may ignore it
    ) as process:
        next(line for line in process.stderr if line.startswith(b"{"))
        process.send_signal(stop)
        out, _ = process.communicate(timeout=60)
    assert process.returncode == 130
    assert [row["n_prompt"] for row in json.loads(out)] == [4]


def test_drafts_are_timed_beside_plain_decoding(tmp_path, capsys):
    path = make_model(tmp_path / "m.gguf", architecture="qwen35", width=64, prediction_block=True)
    flags = "--spec-type draft-mtp --spec-synth-len 4 -n 21 -r 1 -t 1 -o json -oe md"
    assert main(["bench", "-m", str(path), *flags.split()]) == 0
    out, err = capsys.readouterr()
    (row,) = json.loads(out)
    assert (row["drafted"], row["accepted"], row["tokens_per_step"]) == (15, 15, 4)
    assert row["avg_ts"] > 0 and row["plain_ts"] > 0
    assert "4.00 (imposed)" in err and "accepted at random" in err


def test_drafts_of_several_sequences_are_timed_together(tmp_path, capsys, monkeypatch):
    path = make_model(tmp_path / "m.gguf", architecture="qwen35", width=64, prediction_block=True)
    flags = "--spec-type draft-mtp --spec-synth-len 4 -p 0 -d 600 -npl 3 -n 9 -r 1 -t 1 --no-warmup"
    steps = record_steps(monkeypatch)
    assert main(["bench", "-m", str(path), *flags.split(), "-ctk", "f16,q8_0"]) == 0
    shared = [step for step in steps if step[1] > 1]
    assert shared == ([(3, 3)] * 9 + [(3, 3), (12, 3), (12, 3)]) * 2
    assert [cells["type_k"] for cells in table_rows(capsys.readouterr().out)] == ["f16", "q8_0"]


@pytest.mark.parametrize("flags", ["-n 0", "-n 1", "--locality high", "-p 8"])
def test_a_flag_that_drafts_cannot_use_is_refused(light_path, capsys, flags):
    assert main(["bench", "-m", str(light_path), "--spec-type", "auto", *flags.split()]) == 2
    assert "--spec-type" in capsys.readouterr().err
