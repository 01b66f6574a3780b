"""The search and the ABBA order, on engines whose speed is a known function of their settings."""

from dataclasses import replace

import pytest

from qwen3next_ggml import DeviceError
from qwen3next_ggml.bench import search
from qwen3next_ggml.bench.cases import Case, Effort, Loaded, Run
from qwen3next_ggml.bench.runner import Contest, alternate

FIELDS = {"model_type": "none", "model_size": 1, "model_n_params": 1}
CPU = Loaded(("cpu",), ("CPU",), 48, 0, 0, False, FIELDS)
GPU = Loaded(("cuda:0",), ("CUDA0",), 48, 48, 0, False, FIELDS)
HYBRID = replace(GPU, n_cpu_moe=30)
PROMPT = Case("absent.gguf", 2, n_prompt=4096)
GENERATION = Case("absent.gguf", 2, n_gen=128)


class FakeEngine:
    def __init__(self, name, speed, loaded=CPU, journal=None):
        self.name, self.speed, self.loaded = name, speed, loaded
        self.journal = [] if journal is None else journal
        self.cases, self.rival, self.holds = [], None, False

    def measure(self, cases, effort):
        self.journal.append((self.name, len(cases), effort.seed))
        for case in cases:
            assert not (self.rival and self.rival.holds), "both hold the model"
            self.holds = True
            self.cases.append(case)
            speed = self.speed(case)
            if not speed:
                yield case, DeviceError("out of memory")
            else:
                samples = [round(case.tokens * 1e9 / speed)] * effort.repetitions
                yield case, Run(samples, loaded=self.loaded)

    def can_set(self, setting):
        return True

    def release(self):
        self.holds = False


def contest(peer_speed, loaded=CPU, our_speed=lambda case: 300, rows=None, **options):
    journal, rows = [], [] if rows is None else rows
    ours = FakeEngine("A", our_speed, loaded, journal)
    peer = FakeEngine("B", peer_speed, loaded, journal)
    ours.rival, peer.rival = peer, ours
    alternate(ours, peer, [PROMPT, GENERATION], Effort(), Contest(**options), rows.append)
    return rows, peer


def test_turns_alternate_cover_every_test_and_share_their_tokens():
    rows, peer = contest(lambda case: 100, search_peer=False, search_ours=False)
    assert peer.journal == [
        (side, 2, seed) for side, seed in zip("ABBAABBA", [0, 0, 1, 1, 2, 2, 3, 3], strict=True)
    ]
    assert [(row["engine"], row["runs"], row["repetitions"]) for row in rows] == [
        ("llama.cpp", 4, 8),
        ("qwen3next-ggml", 4, 8),
    ] * 2
    assert rows[1]["speedup"] == pytest.approx(3)


def test_each_test_gets_the_peers_best_settings_and_ours():
    def speed(case):
        if case.n_prompt:
            return {1024: 150, 2048: 120}.get(case.n_ubatch, 100) + 10 * case.repack
        return 50 + 5 * (case.flash_attn == "off") - case.repack

    rows, _ = contest(speed, our_speed=lambda case: 300 + (case.n_ubatch == 256))
    assert [(row["n_ubatch"], row["peer_settings"]) for row in rows[1::2]] == [
        (256, "-fa on -b 2048 -ub 1024 --repack 1"),
        (512, "-fa off --repack 0"),
    ]
    assert [row["peer_ts"] for row in rows[1::2]] == pytest.approx([160, 55])


def test_a_model_on_the_gpu_is_searched_in_one_load():
    _, peer = contest(lambda case: 100, GPU)
    assert len({case.load for case in peer.cases}) == 1


def test_pinned_settings_are_not_searched():
    _, peer = contest(lambda case: 100, pinned={"flash_attn": "off", "repack": False})
    assert {(case.flash_attn, case.repack) for case in peer.cases} == {("off", False)}


def test_the_peer_keeps_as_few_experts_in_ram_as_fit():
    def speed(case):
        fits = case.n_cpu_moe >= (33 if case.n_prompt else 28)
        return fits * (100 + 10 * (case.load_mode == "none") + case.n_ubatch / 1000)

    rows, _ = contest(speed, HYBRID)
    assert [(row["n_cpu_moe"], row["load_mode"]) for row in rows[::2]] == [
        (33, "none"),
        (28, "none"),
    ]


@pytest.mark.parametrize("cache_speed", [90, 150])
def test_the_peer_spends_our_memory_on_its_cache_if_that_is_faster(cache_speed):
    def speed(case):
        if not case.moe_cache_mib:
            return 100 * (case.n_cpu_moe >= 30)
        return (case.moe_cache_mib < 17_900) * (
            cache_speed + 10 * min(case.moe_cache_cpu_share, 0.5)
        )

    ours = replace(GPU, n_cpu_moe=48, moe_cache_mib=18_000, expert_mib=48_000)
    rows, _ = contest(speed, ours)
    expected = (48, 17_488) if cache_speed > 100 else (30, 0)
    assert {(row["n_cpu_moe"], row["moe_cache_mib"]) for row in rows[::2]} == {expected}
    assert ("--moe-cache-cpu-share 0.5" in rows[1]["peer_settings"]) == (cache_speed > 100)


def test_the_search_climbs_past_settings_that_fail():
    engine = FakeEngine("B", lambda case: case.n_ubatch * (case.n_ubatch <= 1024))
    start = replace(PROMPT, n_ubatch=4096)
    best = search.best_settings(engine, [start], {"n_ubatch": search.micro_batches})
    assert best[start].n_ubatch == 1024


@pytest.mark.parametrize("disturbed", range(3))
@pytest.mark.parametrize("fastest", [256, 512, 1024])
def test_one_disturbed_trial_does_not_mislead_the_search(fastest, disturbed):
    def speed(case):
        is_disturbed = len(engine.cases) - 1 == disturbed
        return (110 if case.n_ubatch == fastest else 100) * (0.8 if is_disturbed else 1)

    engine = FakeEngine("B", speed)
    best = search.best_settings(engine, [PROMPT], {"n_ubatch": search.micro_batches})
    assert best[PROMPT].n_ubatch == fastest


def test_an_interrupted_contest_reports_the_turns_that_it_finished():
    rows, speeds = [], iter([100] * 3)

    def speed(case):
        if (value := next(speeds, None)) is None:
            raise KeyboardInterrupt
        return value

    with pytest.raises(KeyboardInterrupt):
        contest(speed, rows=rows, search_peer=False, search_ours=False)
    assert [row["runs"] for row in rows] == [2, 1, 1, 1]
