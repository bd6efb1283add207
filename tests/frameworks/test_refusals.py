"""What cannot be saved is refused with advice that works."""

import pytest

from tffs import checkpoint, errors


def test_a_list_of_numbers_and_text_is_saved_only_in_a_tree(ram_url):
    with pytest.raises(errors.InvalidArgumentError, match=r"mixes numbers and text.*nest the list"):
        checkpoint.save(f"{ram_url}/m", {"values": [1, "a"]})
    tree = {"config": {"values": [1, "a"]}}
    assert checkpoint.load_tree(checkpoint.save(f"{ram_url}/m", tree)) == tree


def test_tensorflows_objects_are_saved_as_their_variables(tf, ram_url):
    module = tf.Module()
    module.kernel = tf.Variable(2.0)
    for value in module, tf.train.Checkpoint(module=module):
        with pytest.raises(errors.InvalidArgumentError, match="pass its variables"):
            checkpoint.save(f"{ram_url}/m", value)
    with pytest.raises(errors.InvalidArgumentError, match="wrap it"):
        checkpoint.save(f"{ram_url}/m", module.kernel)
    assert checkpoint.load(checkpoint.save(f"{ram_url}/m", {"kernel": module.kernel})) == {
        "kernel": 2
    }
