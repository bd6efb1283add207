"""Storage servers on loopback. Each starts on first use and serves the rest of the run."""

import pytest

from tests.servers import s3


def pytest_report_header():
    return "S3 server: " + ("MinIO" if s3.has_minio() else "moto, because no `minio` is on PATH")


@pytest.fixture(scope="session")
def s3_server():
    with s3.s3_server() as server:
        yield server


@pytest.fixture
def s3_url(s3_server):
    """A new, empty bucket."""
    return s3_server.new_bucket()
