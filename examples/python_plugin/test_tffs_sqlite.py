"""Run with `pytest` once the plugin is installed."""

import pytest

import tffs
from tffs.testing import FilesystemConformance


class TestSqlite(FilesystemConformance):
    @pytest.fixture
    def root(self, tmp_path):
        tffs.configure("sqlite", database=str(tmp_path / "files.sqlite"))
        return "sqlite://tests"
