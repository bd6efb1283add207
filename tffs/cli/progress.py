"""A progress bar on stderr, if that is a terminal and the work takes a while."""

import contextlib
import sys
import threading
from collections.abc import Callable, Iterator

_DELAY_SECONDS = 0.4
_REFRESH_SECONDS = 0.1


@contextlib.contextmanager
def bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Gives a callback for bytes done and bytes in all. Until its first call, the bar pulses."""
    if not sys.stderr.isatty():
        yield None
        return
    latest: tuple[int, int | None] = 0, None
    is_over = threading.Event()

    def report(done: int, total: int) -> None:
        nonlocal latest
        latest = done, total

    def draw() -> None:
        if is_over.wait(_DELAY_SECONDS):
            return
        from rich import console, progress

        display = progress.Progress(
            title,
            progress.BarColumn(30),
            progress.TaskProgressColumn(),
            progress.TimeElapsedColumn(),
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        task = display.add_task(title, total=None)
        with contextlib.suppress(OSError), display:  # The terminal may have gone.
            while not is_over.wait(_REFRESH_SECONDS):
                display.update(task, completed=latest[0], total=latest[1], refresh=True)

    painter = threading.Thread(target=draw, name="tffs-progress")
    painter.start()
    try:
        yield report
    finally:
        is_over.set()
        painter.join()
