"""Casting floating-point values, which may round but never overflow."""

import numpy as np

from tffs import errors
from tffs.checkpoint.dtypes import Array
from tffs.checkpoint.tools.streaming import blocks


def cast(values: Array, result: Array) -> Array:
    """Fills `result`, rounding ties to even. Raises for a value that its type cannot come near."""
    import ml_dtypes

    largest = float(ml_dtypes.finfo(result.dtype).max)  # type: ignore[no-untyped-call]
    for _, block, out in blocks(values, result):
        _cast_block(largest, block, out)
    return result


def _cast_block(largest: float, values: Array, result: Array) -> None:
    if values.dtype.itemsize < 4:
        values = values.astype(np.float32)
    with np.errstate(all="ignore"):
        result[:] = values
        if -largest <= float(values.min()) and float(values.max()) <= largest:
            return
        before, after = values.astype(np.float64), result.astype(np.float64)
        # Some types saturate, and some turn what is too large into NaN.
        is_rounded = np.abs(before - after) <= largest / 4
        is_kept = is_rounded | (before == after) | (np.isnan(before) & np.isnan(after))
    if not is_kept.all():
        raise errors.InvalidArgumentError(
            f"it holds {before[is_kept.argmin()]:g}, which {result.dtype.name} cannot (its largest "
            f"is {largest:g}); leave this tensor out of the cast, or choose a wider type"
        )
