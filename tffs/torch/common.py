"""What the writer and the reader share."""

from typing import Any

import torch

from tffs import errors, uri
from tffs.checkpoint.formats import paths
from tffs.registry import filesystem_for


def finished(result: Any) -> Any:
    """Returns the future that DCP expects of a call, which here has already done its work."""
    future = torch.futures.Future()
    future.set_result(result)
    return future


class Located:
    """Keeps the path of a checkpoint."""

    def __init__(self, path: uri.PathLike | None = None) -> None:
        """Without a `path`, pass `checkpoint_id` to DCP's function."""
        self._path: str | None = None
        self.reset(path)

    def reset(self, checkpoint_id: uri.PathLike | None = None) -> None:
        if checkpoint_id is not None:
            self._path = paths.absolute(paths.expand(checkpoint_id))

    @property
    def path(self) -> str:
        if self._path is None:
            cause = f"give {type(self).__name__} a path, or pass checkpoint_id"
            raise errors.InvalidArgumentError(cause)
        return self._path

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: uri.PathLike) -> bool:
        try:
            filesystem_for(paths.expand(checkpoint_id))
        except errors.TffsError:
            return False
        return True
