import numpy as np
import pytest

from qwen3next_ggml.bench.stats import Sample, Speed, speed_up, t_quantile

TRIALS = 1500


@pytest.mark.parametrize(
    ("freedom", "published"), [(1, 12.706), (2, 4.303), (4, 2.776), (30, 2.042), (1000, 1.962)]
)
def test_t_quantiles_match_the_published_table(freedom, published):
    assert t_quantile(freedom) == pytest.approx(published, abs=1e-3)


def draw(random, mean, shape, noise, run_noise):
    luck = random.normal(0, run_noise, (shape[0], 1))
    return Speed.of((mean * (1 + luck + random.normal(0, noise, shape))).tolist())


@pytest.mark.parametrize(
    ("shape", "noises", "run_noise"),
    [
        ((1, 5), (0.03, 0.03), 0),
        ((1, 5), (0.01, 0.08), 0),
        ((1, 30), (0.1, 0.05), 0),
        ((2, 3), (0.02, 0.02), 0.03),
        ((4, 2), (0.01, 0.01), 0.05),
    ],
)
def test_intervals_cover_the_truth_as_often_as_they_claim(shape, noises, run_noise):
    random, covered = np.random.default_rng(1), 0
    for _ in range(TRIALS):
        new = draw(random, 250, shape, noises[0], run_noise)
        low, high = speed_up(new, draw(random, 100, shape, noises[1], run_noise)).interval
        covered += low <= 2.5 <= high
    # 95% less three standard errors; Welch's interval errs on the wide side with two runs.
    assert 0.933 <= covered / TRIALS <= (0.99 if shape[0] == 2 else 0.975)


def test_a_build_beside_itself_is_within_noise_and_a_slower_one_is_not():
    random = np.random.default_rng(2)

    def share_within_noise(mean):
        sides = ([draw(random, m, (4, 2), 0.01, 0.01) for m in (mean, 100)] for _ in range(300))
        return np.mean([speed_up(*pair).within_noise for pair in sides])

    assert share_within_noise(100) > 0.92
    assert share_within_noise(93) < 0.02


def test_single_runs_must_also_clear_the_drift_between_runs():
    base = Speed.of([[100, 100.01, 99.99]])
    assert speed_up(Speed.of([[101, 101.01, 100.99]]), base).within_noise
    assert not speed_up(Speed.of([[103, 103.01, 102.99]]), base).within_noise


def test_one_repetition_gives_no_interval():
    ratio = speed_up(Speed.of([[200]]), Speed.of([[99, 101]]))
    assert (ratio.value, ratio.interval, ratio.within_noise) == (2, None, False)


def test_pooling_summaries_equals_summarising_all_values():
    parts = [[1.0, 2.0, 4.0], [7.0], [3.0, 3.5]]
    pooled = Sample.pooled([Sample.of(part) for part in parts])
    values = np.concatenate(parts)
    assert (pooled.mean, pooled.deviation, pooled.count) == pytest.approx(
        (values.mean(), values.std(ddof=1), 6)
    )
