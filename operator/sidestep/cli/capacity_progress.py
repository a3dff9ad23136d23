"""A progress bar for lists of more than one page. It is drawn on standard error, and only on a terminal."""

import contextlib
from collections.abc import Iterator

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TextColumn

from sidestep.cluster.capacity_reading import OnPage
from sidestep.cluster.sources import Source
from sidestep.model.record import Json


@contextlib.contextmanager
def reading_progress() -> Iterator[OnPage]:
    console = Console(stderr=True)
    columns = (TextColumn("Reading {task.description}"), BarColumn(), MofNCompleteColumn())
    progress = Progress(*columns, console=console, transient=True, redirect_stdout=False)
    tasks: dict[str, TaskID] = {}
    counts: dict[str, int] = {}

    def on_page(source: Source, page: Json) -> None:
        name, meta = source.resource.plural, page["metadata"]
        counts[name] = counts.get(name, 0) + len(page["items"] or ())
        if name not in tasks and meta.get("continue") and console.is_terminal:
            tasks[name] = progress.add_task(name, total=None)
        if name in tasks:
            # The server does not say how many are left of a filtered list.
            left = meta.get("remainingItemCount") if meta.get("continue") else 0
            progress.update(
                tasks[name], completed=counts[name], total=None if left is None else counts[name] + left
            )
            progress.start()

    try:
        yield on_page
    finally:
        if tasks:
            progress.stop()
