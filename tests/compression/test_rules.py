import math

import pytest

from lightning_efficient import (
    AdaptiveThreshold,
    FixedThreshold,
    GradientCompression,
    TargetDensityThreshold,
)
from lightning_efficient.compression.gradients.optimizers import compressed_betas


@pytest.mark.parametrize("rule", [AdaptiveThreshold(), TargetDensityThreshold(0.01)])
@pytest.mark.parametrize(("steps", "factor"), [(20, 2), (132, 97), (200, 1024)])
def test_default_decay(rule, steps, factor):
    rising = falling = 1.0
    for _ in range(steps):
        rising, falling = rule.next_threshold(rising, 1.0), rule.next_threshold(falling, 0.0)
    assert rising == pytest.approx(factor, rel=1e-3)
    assert falling == pytest.approx(1 / factor, rel=1e-3)


def test_band_includes_its_ends():
    rule = AdaptiveThreshold(min_density=0.1, max_density=0.2, decay_rate=0.5)
    densities = [0.09, 0.1, 0.15, 0.2, 0.21]
    assert [rule.next_threshold(1.0, density) for density in densities] == [0.5, 1, 1, 1, 2]
    assert TargetDensityThreshold(0.1).next_threshold(1.0, 0.1) == 1.0
    assert FixedThreshold(3).next_threshold(3.0, 1.0) == 3.0


@pytest.mark.parametrize(
    ("build", "error", "message"),
    [
        (lambda: FixedThreshold(-1), ValueError, "`threshold`.*at least 0.*-1"),
        (lambda: FixedThreshold(math.nan), ValueError, "`threshold`.*nan"),
        (lambda: AdaptiveThreshold(0), ValueError, "`initial_threshold`.*above 0"),
        (lambda: AdaptiveThreshold(min_density=0.5), ValueError, "`min_density`.*`max_density`"),
        (lambda: AdaptiveThreshold(decay_rate=1), ValueError, r"`decay_rate`.*\[0.5, 1\)"),
        (lambda: AdaptiveThreshold(decay_rate=0.4), ValueError, "`decay_rate`"),
        (lambda: TargetDensityThreshold(5), ValueError, r"`density`.*\(0, 1\]"),
        (lambda: GradientCompression("big"), TypeError, "`threshold`.*'big'"),
        (lambda: GradientCompression(True), TypeError, "`threshold`.*True"),
        (lambda: GradientCompression(AdaptiveThreshold), TypeError, "instance"),
        (lambda: GradientCompression(encoding="int8"), ValueError, "`encoding`.*'sign'.*'int8'"),
        (lambda: GradientCompression(0, encoding="sign"), ValueError, "would send nothing"),
        (lambda: GradientCompression(relative="no"), TypeError, "`relative`"),
        (lambda: GradientCompression(warmup_steps=-1), ValueError, "`warmup_steps`"),
        (lambda: GradientCompression(warmup_steps=1.5), TypeError, "`warmup_steps`"),
        (lambda: GradientCompression(residual_clip=0), ValueError, "`residual_clip`"),
        (lambda: GradientCompression(momentum="off"), ValueError, "`momentum`.*'keep'"),
    ],
)
def test_bad_arguments(build, error, message):
    with pytest.raises(error, match=message):
        build()


@pytest.mark.parametrize("threshold", [1e-3, FixedThreshold(1e-3), AdaptiveThreshold(1e-3)])
def test_a_given_threshold_is_absolute(threshold):
    assert GradientCompression(threshold)._settings.relative is False


def test_betas_follow_the_delay():
    assert compressed_betas(0.9, 0.95, density=1.0) == pytest.approx((0.9, 0.95))
    assert compressed_betas(0.9, 0.95, density=0.5) == pytest.approx((8 / 9, 0.95))
    assert compressed_betas(0.9, 0.95, density=0.01) == pytest.approx((0, 24.75 / 25.75))
    assert compressed_betas(0.9, 0.9999, density=0.01)[1] == 0.9999
