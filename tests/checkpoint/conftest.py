import dataclasses

import pytest

import tffs
from tffs.plugins import local


@pytest.fixture(params=["default", "tiny requests"])
def request_size(request):
    """With tiny requests, small tensors take the paths that large ones do."""
    if request.param != "default":
        tffs.configure("file", request_size=256, merge_gap=16)
    yield
    tffs.configure("file", request_size=None, merge_gap=None)


@pytest.fixture
def reads():
    """The size of every read of `counted://`, which is the local disk."""
    sizes = []
    table = local.plugin.random_access_file

    def read(file, offset, buffer):
        sizes.append(table.read(file, offset, buffer))
        return sizes[-1]

    counting = dataclasses.replace(table, read=read)
    tffs.register_filesystem(
        "counted", dataclasses.replace(local.plugin, random_access_file=counting)
    )
    yield sizes
    tffs.registry.unregister_filesystem("counted")
