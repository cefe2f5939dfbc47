"""The quick conversions to and from float16 give the very bits of NumPy's own."""

import numpy as np
import pytest

from ulpine.numerics.formats import BFLOAT16, FLOAT16, TF32, converted

pytestmark = pytest.mark.filterwarnings("ignore:.*encountered in:RuntimeWarning")
HALVES = np.arange(2**16, dtype=np.uint16).view(np.float16)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_every_float16_every_tie_and_their_neighbours(dtype):
    for layout in (HALVES, HALVES.reshape(256, 256).T, HALVES.reshape(16, 64, 64)[:, :, 3:]):
        assert converted(layout, dtype).tobytes() == layout.astype(dtype).tobytes()
    grid = np.append(HALVES[:0x7C00].astype(dtype), dtype(2**16))
    points = np.concatenate([grid, (grid[1:] + grid[:-1]) / 2, np.array([1e-40, 1e6, 3e38, np.inf], dtype)])
    x = np.concatenate([points, np.nextafter(points, dtype(0)), np.nextafter(points, dtype(np.inf))])
    x = np.concatenate([x, -x, np.array([np.nan], dtype)])
    assert converted(x, np.float16).tobytes() == x.astype(np.float16).tobytes()
    assert FLOAT16.round(x).tobytes() == np.float32(x).astype(np.float16).astype(np.float32).tobytes()


@pytest.mark.parametrize("format", [FLOAT16, BFLOAT16, TF32], ids=lambda format: format.name)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_one_late_value_off_the_grid_is_seen(format, dtype):
    x = format.round(np.random.default_rng(0).standard_normal(70_000) / 1000).astype(dtype)
    of_own_range = format is FLOAT16
    for last, held in (
        (np.nan, 1),
        (-np.inf, 1),
        (1 + 2**-12, 0),
        (2**-25, not of_own_range),
        (2**16, not of_own_range),
    ):
        x[-1] = last
        assert format.holds(x) == held
