"""`diff`'s relative change and cosine."""

import math

import ml_dtypes
import numpy as np
import pytest

from tests.support.tools import noise, report, run
from tffs import checkpoint


def compared(a, b, **options):
    checkpoint.save("a", a)
    checkpoint.save("b", b)
    return checkpoint.diff("a", "b", **options).differences


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *((dtype, 1) for dtype in (np.float32, np.float16, ml_dtypes.bfloat16, np.complex64)),
        *((np.float32, 1e30), (np.float32, 1e-30), (np.float64, 1e200), (np.float64, 1e-200)),
    ],
)
@pytest.mark.parametrize("changed", [slice(None), slice(9000, 9003)])
def test_they_cover_the_whole_tensor_at_any_scale(dtype, scale, changed):
    a = (noise(20_000, dtype=np.float64) * scale).astype(dtype)
    b = a.copy()
    b[changed] = (noise(20_000, seed=1, dtype=np.float64) * scale).astype(dtype)[changed]
    (found,) = compared({"w": a}, {"w": b})
    x, y = (values.astype(np.complex128).real / scale for values in (a, b))
    norm = np.linalg.norm
    assert found.relative_change == pytest.approx(norm(y - x) / norm(x), rel=1e-5)
    assert 1 - found.cosine == pytest.approx(1 - x @ y / norm(x) / norm(y), rel=1e-4)


def test_sorting_and_the_cases_without_a_figure():
    pairs = {
        "doubled": ([1.0, 2], [2.0, 4]),
        "from_zero": ([0.0, 0], [1.0, 0]),
        "masked": ([-math.inf, 4], [-math.inf, 5]),
        "nan": ([1.0, 2], [1.0, math.nan]),
        "shape": ([1.0], [1.0, 2]),
        "step": (1, 2),
        "turned": ([1.0, 0], [1.0, 0.5]),
    }
    a, b = ({name: np.array(pair[side]) for name, pair in pairs.items()} for side in (0, 1))
    found = compared(a, b, sort="change")
    assert [(one.name, one.relative_change) for one in found[1:]] == [
        *(("shape", None), ("from_zero", math.inf), ("doubled", 1), ("turned", 0.5)),
        *(("masked", 0.25), ("step", None)),
    ]
    by_cosine = report("diff", "a", "b", "--sort", "cosine", status=1)["differences"]
    assert [one["name"] for one in by_cosine[:3]] == ["nan", "shape", "turned"]
    assert "0.894427" in run("diff", "a", "b", status=1).stdout


@pytest.mark.parametrize("order", ["change", "cosine"])
def test_sorting_puts_a_torch_files_counters_after_its_weights(order):
    torch = pytest.importorskip("torch")
    for epoch in 1, 2:
        torch.save({"epoch": epoch, "w": torch.tensor([1.0, epoch])}, f"{epoch}.pt")
    found = checkpoint.diff("1.pt", "2.pt", sort=order).differences
    assert [one.name for one in found] == ["w", "epoch"]
