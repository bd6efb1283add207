"""Geometry: boxes in a tensor, selections of its elements, and their bytes in C order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from operator import add, le
from typing import Any, NamedTuple

import numpy as np

from tffs import errors
from tffs.checkpoint.tensors.dtypes import Array, Shape

Selection = tuple[range, ...]
"""The chosen positions on each axis, ascending."""
BoxArray = Array
"""Many boxes, as contiguous int64 with the axes (box, start or shape, axis of the tensor)."""


class Box(NamedTuple):
    start: Shape
    shape: Shape

    @property
    def slices(self) -> tuple[slice, ...]:
        return tuple(map(slice, self.start, map(add, self.start, self.shape)))

    @property
    def volume(self) -> int:
        return math.prod(self.shape)

    def fits(self, shape: Shape) -> bool:
        if not len(self.start) == len(self.shape) == len(shape):
            return False
        stops = map(add, self.start, self.shape)
        return min(self.start + self.shape, default=0) >= 0 and all(map(le, stops, shape))

    def __str__(self) -> str:
        return "[" + ", ".join(f"{at}:{at + n}" for at, n in zip(*self, strict=False)) + "]"


def slices_of(selection: Selection | None) -> tuple[slice, ...]:
    """Returns the index that takes a selection from an array. None selects all of it."""
    return tuple(slice(chosen.start, chosen.stop, chosen.step) for chosen in selection or ())


def view(array: Array, slices: Iterable[slice]) -> Array:
    """A view of part of an array. Plain indexing would copy the element out of a scalar."""
    index: Any = (*slices, ...)
    part: Array = array[index]
    return part


def whole(shape: Shape) -> Box:
    return Box((0,) * len(shape), shape)


def intersect(box: Box, selection: Selection) -> tuple[Selection, tuple[slice, ...]] | None:
    """The selected positions counted from the box's corner, and their place in the selection."""
    inside, place = [], []
    for start, length, chosen in zip(*box, selection, strict=True):
        first = max(0, -((chosen.start - start) // chosen.step))
        stop = max(0, -((chosen.start - start - length) // chosen.step))
        part = chosen[first:stop]
        if not part:
            return None
        inside.append(range(part.start - start, part[-1] - start + 1, part.step))
        place.append(slice(first, first + len(part)))
    return tuple(inside), tuple(place)


def c_strides(shape: Shape, itemsize: int) -> Shape:
    return tuple(itemsize * math.prod(shape[axis + 1 :]) for axis in range(len(shape)))


def windows(
    box: Box, strides: Shape, itemsize: int, limit: int, max_gap: float = math.inf
) -> Iterator[tuple[Box, int]]:
    """Cuts a non-empty box into smaller ones, in order, and gives the bytes that each spans.

    None spans more than `limit` bytes (or one element), or skips more than `max_gap` at once.
    """
    spans = [itemsize]
    is_sparse = False
    for length, stride in zip(reversed(box.shape), reversed(strides), strict=True):
        is_sparse |= length > 1 and stride - spans[0] > max_gap
        spans.insert(0, spans[0] + (length - 1) * stride)
    axis = next((axis for axis, length in enumerate(box.shape) if length > 1), None)
    if axis is None or (spans[0] <= limit and not is_sparse):
        yield box, spans[0]
        return
    step = 1 if is_sparse else max(1, (limit - spans[axis + 1]) // strides[axis] + 1)
    for at in range(0, box.shape[axis], step):
        start = (*box.start[:axis], box.start[axis] + at, *box.start[axis + 1 :])
        shape = (*box.shape[:axis], min(step, box.shape[axis] - at), *box.shape[axis + 1 :])
        yield from windows(Box(start, shape), strides, itemsize, limit, max_gap)


def split(box: Box, itemsize: int, limit: int) -> list[Box]:
    """Boxes of at most `limit` bytes that follow one another in the C order of `box`."""
    if box.volume * itemsize <= limit:
        return [box]
    return [part for part, _ in windows(box, c_strides(box.shape, itemsize), itemsize, limit)]


def as_array(boxes: Sequence[Box], rank: int) -> BoxArray:
    numbers = np.fromiter(chain.from_iterable(chain.from_iterable(boxes)), np.int64)
    return numbers.reshape(len(boxes), 2, rank)


def describe_overlap(boxes: BoxArray) -> str | None:
    """Says which two boxes share an element, if any do."""
    boxes = boxes[boxes[:, 1].all(axis=1)]
    if len(boxes) < 2:
        return None
    if not boxes.size:
        return "the scalar is stored twice"
    if _follow_one_another(boxes):
        return None
    # Sweep along the axis with the most cuts, where each box has the fewest neighbours.
    axis = np.argmax([len(set(starts)) for starts in boxes[:, 0].T.tolist()])
    boxes = boxes[np.argsort(boxes[:, 0, axis], kind="stable")]
    starts, stops = _corners(boxes)
    reaches = np.searchsorted(starts[:, axis], stops[:, axis])
    for i in np.flatnonzero(reaches > np.arange(1, len(boxes) + 1)).tolist():
        near = slice(i + 1, reaches[i])
        touching = ((starts[near] < stops[i]) & (stops[near] > starts[i])).all(axis=1)
        if touching.any():
            pair = boxes[[i, i + 1 + touching.argmax()]].tolist()
            first, second = (Box(tuple(start), tuple(shape)) for start, shape in pair)
            if first == second:
                return f"slice {first} is there twice"
            return f"slices {first} and {second} overlap"
    return None


def _follow_one_another(boxes: BoxArray) -> bool:
    """Whether, sorted, each box ends before the next starts on the first axis where they differ.

    That shows at once that they are disjoint, and holds for the cells of any grid.
    """
    starts, stops = _corners(boxes[np.lexsort(boxes[:, 0, ::-1].T)])
    axes = ((starts[:-1] != starts[1:]) | (stops[:-1] != stops[1:])).argmax(axis=1)
    return bool((stops[:-1] <= starts[1:])[np.arange(len(axes)), axes].all())


def describe_gap(shape: Shape, boxes: BoxArray) -> str | None:
    """Names a part of the tensor that disjoint boxes leave uncovered, if there is one."""
    if boxes[:, 1].prod(axis=1).sum() == math.prod(shape):
        return None
    starts, stops = _corners(boxes)
    low, high = np.zeros(len(shape), np.int64), np.array(shape, np.int64)

    def sides(low: Array, high: Array) -> Array:
        lengths: Array = (np.minimum(stops, high) - np.maximum(starts, low)).clip(0)
        return lengths

    # Halve the region, keeping a half that is short of elements, until no box reaches into it.
    while (inside := sides(low, high).all(axis=1)).any():
        edges = np.concatenate([starts[inside], stops[inside]])
        cuts = (edges > low) & (edges < high)
        axis = int(cuts.any(axis=0).argmax())
        candidates = np.unique(edges[cuts[:, axis], axis])
        lower_high = high.copy()
        lower_high[axis] = candidates[len(candidates) // 2]
        if sides(low, lower_high).prod(axis=1).sum() < (lower_high - low).prod():
            high = lower_high
        else:
            low[axis] = lower_high[axis]
    gap = Box(tuple(low.tolist()), tuple((high - low).tolist()))
    return f"no slice covers {gap} of shape {list(shape)}"


def check_cover(shape: Shape, boxes: BoxArray) -> None:
    """Requires boxes that are about to be saved to cover a tensor exactly once."""
    if fault := describe_overlap(boxes) or describe_gap(shape, boxes):
        raise errors.InvalidArgumentError(f"{fault}; slices must cover a tensor exactly once")


def _corners(boxes: BoxArray) -> tuple[Array, Array]:
    return boxes[:, 0], boxes[:, 0] + boxes[:, 1]
