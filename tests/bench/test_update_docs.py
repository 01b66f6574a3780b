import subprocess
import sys
from pathlib import Path

from qwen3next_ggml.bench.fields import FIELDS

from .results import llama_bench_row, table_rows, write_jsonl

ROOT = Path(__file__).parents[2]
PAGE = """Before.

<!-- results: run.jsonl n_depth=0 -->
stale
<!-- end results -->

<!-- plot: run.jsonl -->
![Speed](docs/speed.png)
"""


def update_docs(*arguments):
    script = ROOT / "tools" / "update_docs.py"
    return subprocess.run([sys.executable, script, *arguments], check=False).returncode


def test_tables_and_plots_follow_the_results(tmp_path):
    def pair(**test):
        common = dict.fromkeys(FIELDS) | llama_bench_row(model_filename="/home/me/a.gguf", **test)
        common |= {"command": "qwen3next-ggml bench --peer", "repetitions": 5, "n_seqs": 1}
        ratio = {"speedup": 3, "speedup_low": 2.9, "speedup_high": 3.1, "within_noise": False}
        ours = {"engine": "qwen3next-ggml", "avg_ts": 300, "peer_ts": 100, "peer_stddev_ts": 1}
        return common | {"engine": "llama.cpp"}, common | ours | ratio

    readme = tmp_path / "README.md"
    readme.write_text(PAGE)
    results = write_jsonl(tmp_path / "run.jsonl", *pair(), *pair(n_depth=4096))
    assert update_docs(results, "--root", tmp_path, "--check") == 1
    assert readme.read_text() == PAGE
    assert update_docs("--root", tmp_path) == 0
    assert update_docs("--root", tmp_path, "--check") == 0

    text = readme.read_text(encoding="utf-8")
    (row,) = table_rows(text)
    assert (row["test"], row["speed-up"]) == ("pp16", "3.00x (2.90 to 3.10)")
    assert "qwen3next-ggml bench --peer" in text
    assert "stale" not in text
    assert "/home/me" not in (tmp_path / "docs/results/run.jsonl").read_text()
    assert (tmp_path / "docs/speed.png").read_bytes().startswith(b"\x89PNG")


def test_the_projects_tables_are_up_to_date():
    assert update_docs("--check") == 0
