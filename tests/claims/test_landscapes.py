"""Densities, tails and contours of clouds that are skewed, spiked and edged."""

import calibration
import matplotlib.pyplot as plt
import numpy as np
import pytest
from small_models import LAGS, RETENTION

import pbcm_jax as pbcm


@pytest.mark.parametrize("cloud", calibration.CLOUDS)
def test_tails_are_uniform_and_densities_right_or_covered(cloud):
    below_5, below_50, _, covered = calibration.cloud_figures(cloud, 1000, 4)
    assert below_5 == pytest.approx(0.05, abs=0.015)
    assert below_50 == pytest.approx(0.5, abs=0.03)
    assert covered > 0.93


def test_a_spike_is_not_smeared_over_a_long_tail():
    for key in range(3):
        landscape = pbcm.uninformed(key, RETENTION, LAGS, progress=False).landscape()
        found = landscape.representativeness([4, 4.6])
        # Counted among a million replicates, the density is 0.001 to 0.002 and the tail 0.19.
        assert 0.001 / 1.5 < found.density["power"][0] < 0.002 * 1.5
        assert abs(found.tail["power"][0] - 0.19) < 2 * found.tail_errors["power"][0]


@pytest.mark.parametrize("cloud", calibration.CLOUDS)
def test_contours_hold_their_share_of_fresh_replicates(cloud):
    rng, draw = np.random.default_rng(0), calibration.CLOUDS[cloud][0]
    result = pbcm.Result.from_gof([draw(rng, 20_000), draw(rng, 20_000)], ["A", "B"])
    ax = pbcm.plot.landscape(result, data_from="A")
    fresh = draw(rng, 2000)
    bands = [
        sum(type(path)(ring).contains_points(fresh) for ring in path.to_polygons()) % 2
        for path in ax.collections[0].get_paths()
    ]
    plt.close()
    np.testing.assert_allclose(np.cumsum(np.mean(bands[::-1], 1)), [0.5, 0.9, 0.99], atol=0.035)


def test_tied_fits_have_no_finite_density_and_leave_their_neighbours_alone():
    rng = np.random.default_rng(0)
    own, gaps = rng.gamma(5, size=20_000), rng.exponential(size=20_000) * (rng.random(20_000) < 0.5)
    density, error, tail = calibration.place(np.c_[own, own - gaps], [[4, 4], [4, 3.9], [4, 4.1]])
    assert error[0] >= density[0] > 100
    assert density[1] == pytest.approx(0.1954 * 0.5 * np.exp(-0.1), rel=0.25)
    assert (density[2], tail[2]) == (0, 1 / 20_001)
