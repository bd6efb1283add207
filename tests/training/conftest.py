import pytest


@pytest.fixture(params=["local", "s3"])
def root(request, tmp_path):
    """An empty folder on local disk, and an empty bucket."""
    return str(tmp_path) if request.param == "local" else request.getfixturevalue("s3_url")
