"""Token ids whose routing repeats."""

import json

from qwen3next_ggml.bench import locality
from qwen3next_ggml.cli import main

from ..models import make_model


def test_lru_forgets_what_was_used_longest_ago():
    assert locality.lru_hits([1, 2, 1, 3, 1, 2], 2) == [False, False, True, False, True, False]


def test_each_level_is_printed_with_its_hit_rate(tmp_path, capsys):
    sizes = {"experts": 64, "experts_used": 2, "expert_width": 32, "heads": 2, "kv_heads": 1}
    path = make_model(tmp_path / "m.gguf", **sizes)
    flags = ["-dev", "cpu", "-t", "1", "-p", "0", "-r", "1", "-o", "jsonl", "-oe", "md"]
    assert main(["bench", "-m", str(path), "--locality", "none,low,high", *flags]) == 0
    out, table = capsys.readouterr()
    none, low, high = (json.loads(line)["lru_hit_rate"] for line in out.splitlines())
    assert 0.15 < none < low < high < 1
    assert "LRU hits" in table and f"{high:.0%}" in table
