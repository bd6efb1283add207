"""Statistics of each tensor, in one pass."""

import math
import re
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from tffs import uri
from tffs.checkpoint import notebook
from tffs.checkpoint.formats.progress import Progress
from tffs.checkpoint.formats.store import TensorInfo
from tffs.checkpoint.objects.names import Patterns
from tffs.checkpoint.reading.reader import CheckpointReader
from tffs.checkpoint.tensors.dtypes import Array, Shape
from tffs.checkpoint.tools.streaming import blocks, stream

MAX_BINS = 16
_MIN_EXPONENT = -1000  # So that 2.0**-exponent does not overflow.
_FLOAT64_DIGITS = 53
_SCORE = re.compile(r"best|\bcallbacks/")  # As in Lightning's `callbacks/.../kth_value`.


class Histogram(NamedTuple):
    """Bin `i` counts the values from `start + i * width` up to the next bin's."""

    start: float
    width: float
    counts: list[int]


class TensorStats(NamedTuple):
    """One tensor's statistics. `min` to `histogram` cover its finite values, if it has any.

    Complex numbers count by their magnitude.
    """

    info: TensorInfo
    readable_name: str
    zeros: int
    nans: int
    infs: int
    first_non_finite: Shape | None
    min: float | None = None
    max: float | None = None
    mean: float | None = None
    std: float | None = None
    histogram: Histogram | None = None

    @property
    def is_broken(self) -> bool:
        """Whether it has a NaN or an infinity, other than a best score that is still infinite."""
        if self.infs and not self.info.shape and _SCORE.search(self.readable_name):
            return False
        return bool(self.nans or self.infs)


class Statistics(list[TensorStats]):
    """The result of `stats`: a list of `TensorStats`, with the checkpoint's `prefix`."""

    prefix: str

    def _repr_html_(self) -> str:
        """Tensors with a NaN or an infinity come first, as the table may be cut."""
        ordered = sorted(self, key=lambda one: not one.is_broken)
        header = "name", "min", "max", "mean", "std", "zeros", "NaN", "Inf"
        rows = (
            (s.readable_name, s.min, s.max, s.mean, s.std, s.zeros, s.nans, s.infs) for s in ordered
        )
        return notebook.table(f"{self.prefix}: {len(self):,} numeric tensors", header, rows)


class _Spread(NamedTuple):
    """A summary of finite values. The last three fields count in units of `2 ** exponent`.

    That unit is the width of a bin, so bins merge exactly, and no square overflows.
    """

    size: int
    low: Any
    high: Any
    exponent: int
    mean: float
    squares: float
    """The sum of squared distances from the mean."""
    bins: dict[int, int]

    def coarsened(self, exponent: int) -> "_Spread":
        shift = exponent - self.exponent
        if not shift:
            return self
        bins: dict[int, int] = {}
        for number, count in self.bins.items():
            bins[number >> shift] = bins.get(number >> shift, 0) + count
        moments = math.ldexp(self.mean, -shift), math.ldexp(self.squares, -2 * shift)
        return _Spread(self.size, self.low, self.high, exponent, *moments, bins)

    def merged(self, other: "_Spread") -> "_Spread":
        low, high = min(self.low, other.low), max(self.high, other.high)
        exponent = max(self.exponent, other.exponent, _exponent_for(low, high))
        a, b = self.coarsened(exponent), other.coarsened(exponent)
        size, gap = a.size + b.size, b.mean - a.mean
        squares = a.squares + b.squares + gap * gap * a.size * b.size / size
        bins = a.bins | {number: a.bins.get(number, 0) + n for number, n in b.bins.items()}
        return _Spread(size, low, high, exponent, a.mean + gap * b.size / size, squares, bins)


@dataclass
class _Tally:
    zeros: int = 0
    nans: int = 0
    infs: int = 0
    first_non_finite: int | None = None
    spread: _Spread | None = None

    def add(self, later: "_Tally") -> None:
        self.zeros += later.zeros
        self.nans += later.nans
        self.infs += later.infs
        if self.first_non_finite is None:
            self.first_non_finite = later.first_non_finite
        if later.spread:
            self.spread = self.spread.merged(later.spread) if self.spread else later.spread

    def result(self, info: TensorInfo, readable_name: str) -> TensorStats:
        position = position_in(info.shape, self.first_non_finite)
        counts = info, readable_name, self.zeros, self.nans, self.infs, position
        if self.spread is None:
            return TensorStats(*counts)
        size, low, high, exponent, mean, squares, bins = self.spread
        unit, first = 2.0**exponent, min(bins)
        heights = [bins.get(number, 0) for number in range(first, max(bins) + 1)]
        histogram = Histogram(first * unit, unit, heights)
        mean = float(min(max(mean * unit, low), high))
        std = math.sqrt(squares / size) * unit if low != high else 0.0
        return TensorStats(*counts, low, high, mean, std, histogram)


def position_in(shape: Shape, flat: int | None) -> Shape | None:
    return None if flat is None else tuple(map(int, np.unravel_index(flat, shape)))


def _exponent_for(low: float, high: float) -> int:
    """Returns log2 of the narrowest bin width with which `MAX_BINS` bins span the range."""
    exponent = math.frexp(max(-low, high))[1] - _FLOAT64_DIGITS if low or high else _MIN_EXPONENT
    exponent = max(exponent, 0 if isinstance(low, int) else _MIN_EXPONENT)
    if half := high / 2 - low / 2:
        exponent = max(exponent, math.frexp(half / MAX_BINS)[1])
    while math.floor(high * 2.0**-exponent) - math.floor(low * 2.0**-exponent) >= MAX_BINS:
        exponent += 1
    return exponent


def _tally_part(_info: TensorInfo, start: int, values: Array) -> list[_Tally]:
    return [_tally_block(start + at, block) for at, block in blocks(values)]


def _tally_block(start: int, values: Array) -> _Tally:
    if values.dtype.kind == "c":
        is_nan = np.isnan(values)
        values = np.where(is_nan, np.nan, np.abs(values.astype(np.complex128)))
    elif values.dtype.itemsize < 4 and values.dtype.kind not in "iu":
        values = values.astype(np.float32 if "float" in values.dtype.name else np.int8)
    tally = _Tally(zeros=int(np.count_nonzero(values == 0)))
    low, high = values.min().item(), values.max().item()
    if not (math.isfinite(low) and math.isfinite(high)):
        is_finite = np.isfinite(values)
        tally.first_non_finite = start + int(is_finite.argmin())
        tally.nans = int(np.count_nonzero(np.isnan(values)))
        values = values[is_finite]
        tally.infs = is_finite.size - values.size - tally.nans
        if not values.size:
            return tally
        low, high = values.min().item(), values.max().item()
    exponent = _exponent_for(low, high)
    first = math.floor(low * 2.0**-exponent)
    scaled = values.astype(np.float64)
    scaled *= 2.0**-exponent
    numbers = np.floor(scaled)
    numbers -= first
    counts = np.bincount(numbers.astype(np.intp)).tolist()
    mean = float(scaled.sum()) / values.size
    scaled -= mean
    squares = float(np.einsum("i,i", scaled, scaled))
    bins = dict(enumerate(counts, first))
    tally.spread = _Spread(values.size, low, high, exponent, mean, squares, bins)
    return tally


def stats(
    path: uri.PathLike,
    *,
    select: Patterns = (),
    exclude: Patterns = (),
    progress: Progress | None = None,
) -> Statistics:
    """Returns statistics of each numeric tensor. Strings and unreadable dtypes have none."""
    results = Statistics()
    with CheckpointReader(path) as reader:
        results.prefix = uri.redact(reader.prefix)
        names = reader.names()
        infos = map(reader.info, names.chosen(select, exclude))
        numeric = [info for info in infos if info.dtype.size]
        tally = _Tally()
        with stream(reader, numeric, progress, _tally_part) as parts:
            for part in parts:
                for block in part.result:
                    tally.add(block)
                if part.is_last:
                    results.append(tally.result(part.info, names.name_of(part.info.name)))
                    tally = _Tally()
    return results
