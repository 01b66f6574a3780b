import subprocess
import sys
from pathlib import Path

from qwen3next_ggml.bench import serving, speculation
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


def rendered(folder, *rows):
    (folder / "README.md").write_text("<!-- results: run.jsonl -->\n<!-- end results -->\n")
    assert update_docs(write_jsonl(folder / "run.jsonl", *rows), "--root", folder) == 0
    return (folder / "README.md").read_text(encoding="utf-8")


def test_speculation_is_shown_with_its_models_and_hardware(tmp_path):
    row = dict.fromkeys(speculation.FIELDS, 2) | {"draft": "mtp", "avg_ts": 5, "command": "bench"}
    rows = [row | {"model_filename": name, "device_info": "A GPU"} for name in ("a.gguf", "b.gguf")]
    text = rendered(tmp_path, *rows)
    assert [(r["model"], r["gain"]) for r in table_rows(text)] == [("a", "2.50x"), ("b", "2.50x")]
    assert "(imposed)" in text and "A GPU:" in text


def test_a_column_that_only_some_rows_have_is_kept(tmp_path):
    row = dict.fromkeys(serving.FIELDS, 2) | {"server": "ours", "command": "bench --serve"}
    text = rendered(tmp_path, row | {"model": "a.gguf", "n_long_prompt": 0}, row | {"model": "b"})
    found = [(cells["model"], cells["long prompt ms"]) for cells in table_rows(text)]
    assert found == [("a", ""), ("b", "2")]


def test_the_projects_tables_are_up_to_date():
    assert update_docs("--check") == 0
