"""Writing an extent to a file, with a running checksum for each of its chunks."""

from collections.abc import Callable

from tffs.checkpoint.formats.crc import CRC32C
from tffs.runtime import memory
from tffs.vfs.parts import PartWriter


class SummedExtent:
    """Takes checksums from the copy that is written, so they hold even if the source changes."""

    def __init__(
        self,
        file: PartWriter,
        chunk_size: int,
        on_copy: Callable[[memoryview], object] | None = None,
    ) -> None:
        self._on_copy = on_copy
        self.size = self.checksum = 0
        self._file = file
        self._chunk_size = chunk_size
        self._running: list[int] = []

    def write(self, data: memoryview) -> None:
        while data:
            space = self._file.reserve(len(data))
            memory.copy(space, data[: len(space)])
            data = data[len(space) :]
            if self._on_copy:
                self._on_copy(space)
            while chunk := space[: self._chunk_size - self.size % self._chunk_size]:
                self.checksum = CRC32C.keeping_gil(chunk, self.checksum)
                self.size, space = self.size + len(chunk), space[len(chunk) :]
                if self.size % self._chunk_size == 0:
                    self._running.append(self.checksum)

    def running_checksums(self) -> list[int]:
        """Returns the checksum up to the end of each chunk. The last chunk may be short."""
        return [*self._running, self.checksum] if self.size % self._chunk_size else self._running
