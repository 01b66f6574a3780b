import pytest

from qwen3next_ggml.bench import plot
from qwen3next_ggml.bench.comparison import Series
from qwen3next_ggml.bench.readers import read_results
from qwen3next_ggml.cli import main

from .results import LLAMA_BENCH, table_rows, write_jsonl
from .results import llama_bench_row as row

RATIO = "speed-up (95% interval)"


@pytest.fixture
def compare(tmp_path, capsys):
    def run(base, new, *flags):
        files = write_jsonl(tmp_path / "a", *base), write_jsonl(tmp_path / "b", *new)
        status = main(["compare", *files, *flags])
        return status, *capsys.readouterr()

    return run


@pytest.mark.parametrize("form", ["md", "csv", "json", "jsonl", "sql"])
def test_every_format_matches_markdown(capsys, form):
    files = [str(LLAMA_BENCH / f"results.{name}") for name in ("md", form)]
    assert main(["compare", *files]) == 0
    out = capsys.readouterr().out
    assert len(table_rows(out)) == 8
    assert "Unmatched" not in out
    if form == "md":
        assert all(cells[RATIO].endswith("within noise") for cells in table_rows(out))


def test_results_of_the_first_release_still_open(capsys):
    assert main(["compare", str(LLAMA_BENCH.parent / "released.jsonl")]) == 0
    assert [(cells["test"], cells[RATIO]) for cells in table_rows(capsys.readouterr().out)] == [
        ("pp512", "2.87x (2.46 to 3.35)"),
        ("tg128", "1.52x (1.33 to 1.74)"),
    ]


def test_rows_match_by_settings_not_by_order(compare):
    base = [row(n_threads=1), row(n_threads=2, avg_ts=150), row(n_threads=8)]
    new = [row(n_threads=2, avg_ts=450), row(n_threads=1, avg_ts=200), row(n_prompt=99)]
    status, out, _ = compare(base, new)
    assert status == 0
    assert [(r["threads"], r[RATIO][:5]) for r in table_rows(out)] == [
        ("2", "3.00x"),
        ("1", "2.00x"),
    ]
    unmatched = table_rows(out.split("Unmatched rows")[1])
    assert [(r["only in"], r["threads"], r["test"]) for r in unmatched] == [
        ("a", "8", "pp16"),
        ("b", "1", "pp99"),
    ]


def test_old_spellings_match_new_ones(compare):
    old = row(
        backends="CUDA", n_gpu_layers=99, flash_attn=True, model_type="qwen3next 80B.A3B BF16"
    )
    for name in ("n_depth", "n_cpu_moe", "load_mode", "n_ubatch"):
        del old[name]
    status, out, _ = compare([old], [row(backends="CUDA", model_filename="C:\\other.gguf")])
    assert (status, len(table_rows(out))) == (0, 1)


def test_each_of_our_tiers_meets_each_setting_that_only_llama_cpp_has(compare):
    theirs = [row(repack=False), row(repack=True)]
    ours = [
        row(engine="qwen3next-ggml", kernels=name, repack=False) for name in ("auto", "chunked")
    ]
    pairs = [(r["kernels"], r["rpk"]) for r in table_rows(compare(theirs, ours)[1])]
    assert pairs == [("auto", "0"), ("auto", "1"), ("chunked", "0"), ("chunked", "1")]


def test_without_a_match_it_says_what_to_ignore(compare):
    base, new = [row()], [row(n_ubatch=128, avg_ts=50)]
    status, _, err = compare(base, new, "--fail-below", "0.95")
    assert status == 2
    assert "--ignore n_ubatch" in err
    status, out, _ = compare(base, new, "--ignore", "ub")
    assert (status, table_rows(out)[0]["n_ubatch"]) == (0, "512 / 128")


@pytest.mark.parametrize(
    ("mean", "deviation", "expected"), [(90, 1, 1), (96, 0.1, 0), (90, 20, 0), (120, 1, 0)]
)
def test_fail_below(compare, mean, deviation, expected):
    new = [row(avg_ts=mean, stddev_ts=deviation)]
    status, _, err = compare([row()], new, "--fail-below", "0.95")
    assert status == expected
    assert ("regression" in err) == bool(expected)


def test_noise_between_runs_widens_the_interval(compare):
    base, new = ([row(avg_ts=mean) for mean in means] for means in ([90, 110, 100], [95, 85, 99]))
    (cells,) = table_rows(compare(base, new)[1])
    assert cells[RATIO].startswith("0.930x")
    assert cells[RATIO].endswith("within noise")


def test_one_file_with_two_builds(tmp_path, capsys):
    rows = row(build_commit="aaaaaaa"), row(build_commit="bbbbbbb", avg_ts=50)
    assert main(["compare", write_jsonl(tmp_path / "both", *rows), "--fail-below", "0.95"]) == 1
    assert table_rows(capsys.readouterr().out)[0]["llama.cpp bbbbbbb t/s"] == "50.00 ± 1.00"
    assert main(["compare", write_jsonl(tmp_path / "one", row())]) == 2


def test_the_builds_of_a_post_are_never_pooled(tmp_path, capsys):
    def table(speed, build):
        return f"| test | t/s |\n| - | - |\n| pp512 | {speed} ± 2 |\n\nbuild: {build} (7)\n\n"

    post, other = tmp_path / "post", tmp_path / "other"
    post.write_text(table(400, "aaa") + table(500, "bbb"), encoding="utf-8")
    other.write_text(table(1000, "ccc"), encoding="utf-8")
    for files, expected in (([post], ["1.25x"]), ([post, other], ["2.50x", "2.00x"])):
        assert main(["compare", *map(str, files)]) == 0
        assert [cells[RATIO][:5] for cells in table_rows(capsys.readouterr().out)] == expected


def test_plot_has_a_panel_for_each_sweep(tmp_path, compare):
    rows = [row(n_prompt=n) for n in (128, 512, 2048)]
    rows += [row(n_prompt=0, n_gen=128, n_depth=depth) for depth in (0, 1024, 32768)]
    rows += [row(n_prompt=8, n_gen=8, model_type="$not^^math$")]
    assert compare(rows, rows, "--plot", str(tmp_path / "out.png"))[0] == 0
    assert (tmp_path / "out.png").read_bytes().startswith(b"\x89PNG")
    panels = plot.panels([Series.of("a", read_results(tmp_path / "a"))])
    assert {panel.title: len(panel.tests) for panel in panels} == {
        "Prompt processing": 3,
        "Generation (tg128)": 3,
        "Both (pp8+tg8)": 1,
    }


DRAFTED = {"draft": "mtp", "n_prompt": 16, "n_gen": 8, "avg_ts": 50.0, "imposed_length": None}
SERVED = {"server": "a", "model": "m", "n_clients": 4, "n_prompt": 16, "n_gen": 8, "avg_ts": 50.0}
PLAIN = {"n_prompt": 16, "n_gen": 8, "avg_ts": 50.0}


@pytest.mark.parametrize(
    ("one", "other", "test"),
    [
        (PLAIN | {"locality": "high"}, PLAIN | {"locality": "none"}, "pp16+tg8"),
        (PLAIN | {"moe_cache_mib": 0}, PLAIN | {"moe_cache_mib": 512}, "pp16+tg8"),
        (DRAFTED, DRAFTED | {"imposed_length": 3}, "tg8 @ d16"),
        (DRAFTED | {"imposed_length": 2}, DRAFTED | {"imposed_length": 3}, "tg8 @ d16"),
        (DRAFTED, DRAFTED | {"draft": "ngram"}, "tg8 @ d16"),
        (DRAFTED, PLAIN | {"n_prompt": 0, "n_depth": 16}, "tg8 @ d16"),
        (SERVED, SERVED | {"model": "n"}, "pp16+tg8, 4 sequences"),
        (SERVED, PLAIN | {"n_seqs": 4}, "pp16+tg8, 4 sequences"),
    ],
)
def test_rows_that_time_different_things_are_never_pooled(compare, one, other, test):
    rows = [one, other | {"avg_ts": 500.0}]
    status, out, _ = compare(rows, rows[::-1])
    assert status == 0
    assert [(cells["test"], cells[RATIO][:5]) for cells in table_rows(out)] == [(test, "1.00x")] * 2
