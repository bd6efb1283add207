"""Finding gaps and overlaps among boxes."""

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from tests.support.strategies import slicings
from tffs.checkpoint.tensors import boxes
from tffs.checkpoint.tensors.boxes import Box


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3).map(tuple), st.data())
def test_gaps_and_overlaps_are_those_that_counting_each_element_finds(shape, data):
    cut = list(data.draw(slicings(shape)))
    if data.draw(st.booleans()):
        cut.pop()
    for _ in range(data.draw(st.integers(0, 2))):
        start = tuple(data.draw(st.integers(0, n)) for n in shape)
        lengths = (data.draw(st.integers(0, n - at)) for n, at in zip(shape, start, strict=True))
        cut.append(Box(start, tuple(lengths)))
    counts = np.zeros(shape, int)
    for box in cut:
        counts[box.slices] += 1
    array = boxes.as_array(cut, len(shape))
    assert bool(boxes.describe_overlap(array)) == (counts.max() > 1)
    if counts.max() <= 1:
        assert bool(boxes.describe_gap(shape, array)) == (counts.min() == 0)


def test_a_pinwheel_has_no_overlap_until_a_blade_grows():
    blades = [((0, 0), (1, 2)), ((0, 2), (2, 1)), ((2, 1), (1, 2)), ((1, 0), (2, 1))]
    boxes.check_cover((3, 3), np.array([*blades, ((1, 1), (1, 1))]))
    overlap = boxes.describe_overlap(np.array([*blades, ((1, 1), (2, 1))]))
    assert overlap == "slices [1:3, 1:2] and [2:3, 1:3] overlap"
