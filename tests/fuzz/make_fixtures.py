"""Has TensorFlow write the small files in fixtures/: `python -m tests.fuzz.make_fixtures`."""

import numpy as np
import tensorflow as tf

from tests.fuzz.target import FIXTURES

matrix = np.arange(12, dtype=np.float32).reshape(3, 4)
names = ["half", "ints", "scalar", "sliced", "sliced", "words"]
specs = ["", "", "", "3 4 -:0,1", "3 4 0,3:1,3", ""]
values = [np.ones(3, np.float16), [-1, 300], True, matrix[:, :1], matrix[:, 1:], ["a", "", "bc"]]
tf.raw_ops.SaveV2(
    prefix=str(FIXTURES / "v2"), tensor_names=names, shape_and_slices=specs, tensors=values
)
tf.raw_ops.SaveSlices(
    filename=str(FIXTURES / "v1"), tensor_names=names, shapes_and_slices=specs, data=values
)
root = tf.train.Checkpoint(w=tf.Variable(matrix), it=iter(tf.data.Dataset.range(3)))
tf.train.CheckpointManager(root, str(FIXTURES), 1).save()
