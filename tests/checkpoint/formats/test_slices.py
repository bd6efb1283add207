"""Lists of slices, against TensorFlow's own messages."""

import numpy as np
import pytest

from tffs import errors
from tffs.checkpoint.formats.slices import Cut, encode_slices, slice_key
from tffs.checkpoint.tensors.boxes import Box

pytestmark = pytest.mark.usefixtures("tf")


def listing(*slices):
    from tensorflow.core.protobuf.tensor_bundle_pb2 import BundleEntryProto

    listed = [{"extent": [{"start": at, "length": n} for at, n in one]} for one in slices]
    return BundleEntryProto(slices=listed).SerializeToString()


@pytest.mark.parametrize("rank", [1, 3, 20])
def test_slices_are_coded_as_tensorflow_codes_them(rank):
    numbers = np.random.default_rng(rank).choice([0, 1, 127, 128, 1 << 56], (50, 2, rank))
    message = listing(*(one.T.tolist() for one in numbers))
    assert encode_slices(numbers) == message
    cut = [Box(*map(tuple, one)) for one in numbers.tolist()]
    assert Cut((1 << 57,) * rank, message).slices(b"w") == [(slice_key(b"w", b), b) for b in cut]


def test_an_extent_without_a_length_is_the_whole_axis():
    cut = Cut((4, 5), listing([(0, 3), (0, None)], [(3, 1), (0, None)]))
    assert cut.slices(b"w", (range(3, 4), range(4, 5))) == [
        (slice_key(b"w", Box((3, 0), (1, -1))), Box((3, 0), (1, 5)))
    ]


@pytest.mark.parametrize(
    "extents",
    [[], [(0, 1), (0, 1)], [(-1, 2)], [(3, -2)], [(1, None)], [(1 << 62, 1 << 62)], [(6, 1)]],
)
def test_a_slice_that_does_not_fit_is_damage(extents):
    with pytest.raises(errors.DataLossError, match=r"does not fit shape \[6\]"):
        Cut((6,), listing([(0, 2)], extents, [(2, 2)]))


def test_a_list_that_is_cut_short_is_damage():
    message = listing([(300, 200), (0, 7)])
    for size in range(1, len(message)):
        with pytest.raises(errors.DataLossError, match="malformed"):
            Cut((500, 7), message[:size])
