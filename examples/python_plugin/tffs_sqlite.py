"""`sqlite://`: each file is a row of a table. A directory exists while it holds a file."""

import io
import sqlite3
from contextlib import closing

from tffs import errors
from tffs.ops import FileStatistics, Plugin


class Reader:
    def __init__(self, data: bytes) -> None:
        self.data = memoryview(data)

    def read(self, offset: int, buffer: memoryview) -> int:
        piece = self.data[offset : offset + len(buffer)]
        buffer[: len(piece)] = piece
        return len(piece)


class Writer:
    def __init__(self, files: "SqliteFilesystem", path: str) -> None:
        self.files, self.path, self.data = files, path, io.BytesIO()

    def append(self, data: memoryview) -> None:
        self.data.write(data)

    def close(self) -> None:
        self.files.query("REPLACE INTO files VALUES (?, ?)", self.path, self.data.getvalue())


class SqliteFilesystem:
    def __init__(self, database: str = "files.sqlite") -> None:
        self.database = database
        self.query("CREATE TABLE IF NOT EXISTS files (path TEXT PRIMARY KEY, data BLOB)")

    def query(self, sql: str, *values: object) -> list:
        """A connection for each call, because calls come from any thread."""
        with closing(sqlite3.connect(self.database, timeout=60)) as connection, connection:
            return [row[0] for row in connection.execute(sql, values)]

    def new_random_access_file(self, path: str) -> Reader:
        for data in self.query("SELECT data FROM files WHERE path = ?", path):
            return Reader(data)
        raise errors.NotFoundError("no such file")

    def new_writable_file(self, path: str) -> Writer:
        return Writer(self, path)

    def stat(self, path: str) -> FileStatistics:
        for length in self.query("SELECT length(data) FROM files WHERE path = ?", path):
            return FileStatistics(length)
        self.get_children(path)
        return FileStatistics(0, is_directory=True)

    def get_children(self, path: str) -> list[str]:
        stem = path.rstrip("/")  # "0" is the character after "/".
        paths = self.query("SELECT path FROM files WHERE path > ?1||'/' AND path < ?1||'0'", stem)
        if stem and not paths:
            raise errors.NotFoundError("no such file or directory")
        return list({below[len(stem) + 1 :].partition("/")[0] for below in paths})

    def delete_file(self, path: str) -> None:
        if not self.query("DELETE FROM files WHERE path = ? RETURNING path", path):
            raise errors.NotFoundError("no such file")

    def create_dir(self, path: str) -> None:
        """There is nothing to store."""

    def delete_dir(self, path: str) -> None:
        if self.get_children(path):
            raise errors.FailedPreconditionError("the directory is not empty")


plugin = Plugin.from_classes(
    SqliteFilesystem, Reader, Writer, atomic_write=True, implicit_directories=True
)
