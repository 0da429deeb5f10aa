"""The generator behind dropout and bernoulli. Each limit is five standard deviations."""

import numpy as np
import pytest

pytestmark = [pytest.mark.xla, pytest.mark.engine("jax")]

SIDE = 1024
LIMIT = 5 / SIDE


def draw(*seed):
    import jax

    from sparkgap.engines.jax.lowerings.random import chances

    key = jax.random.wrap_key_data(np.array(seed, np.uint32), impl="threefry2x32")
    return np.asarray(chances(key, (SIDE, SIDE)), np.float64)


def correlation(a, b):
    return abs(np.corrcoef(a.ravel(), b.ravel())[0, 1])


@pytest.fixture(params=[(0, 0), *np.random.default_rng(0).integers(2**32, size=(2, 2)).tolist()], ids=str)
def seed(request, runtime):
    return request.param


def test_values_and_their_neighbours_fill_a_grid_evenly(seed):
    values = draw(*seed)
    assert 0 <= values.min() < values.max() < 1
    for first, second in ((values[::2], values[1::2]), (values[:, ::2], values[:, 1::2])):
        counts = np.histogram2d(first.ravel(), second.ravel(), 64, [(0, 1)] * 2)[0]
        assert abs(counts.var() / counts.mean() - 1) < 5 * (2 / counts.size) ** 0.5


def test_no_distance_links_two_positions(seed):
    values = draw(*seed).ravel()
    spectrum = np.abs(np.fft.rfft((values - 0.5) * 12**0.5)) ** 2
    assert np.abs(np.fft.irfft(spectrum)[1:] / len(values)).max() < 1.3 * LIMIT  # The largest of half a million.


def test_rows_and_columns_vary_as_those_of_independent_draws(seed):
    kept = draw(*seed) >= 0.1
    for counts in (kept.sum(0), kept.sum(1)):
        assert abs(counts.var() / (SIDE * 0.1 * 0.9) - 1) < 5 * (2 / SIDE) ** 0.5


def test_other_seeds_give_unrelated_values(runtime):
    first, *others = (draw(*seed) for seed in np.random.default_rng(1).integers(2**32, size=(12, 2)))
    assert max(correlation(first, other) for other in others) < LIMIT


@pytest.mark.parametrize("bit", [0, 15, 16, 31])
def test_both_halves_of_a_seed_count(runtime, bit):
    assert correlation(draw(0, 0), draw(1 << bit, 0)) < LIMIT
    assert correlation(draw(0, 0), draw(0, 1 << bit)) < LIMIT
