"""Work that need not run one call after another: tasks in lanes, which a CUDA graph may run side by side."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

from layerbench.impls.runtime.types import Call


@dataclass(frozen=True, eq=False)
class Task:
    """Calls that run in order, once all the tasks in `after` have ended."""

    lane: int
    calls: tuple[Call, ...]
    after: tuple["Task", ...]


class Lanes:
    """A lane's tasks run in the order that they were added. Running all the tasks in that order must be right too."""

    def __init__(self) -> None:
        self.tasks: list[Task] = []
        self.last: dict[int, Task] = {}

    def add(self, lane: int, calls: Iterable[Call], *after: Task | None) -> Task:
        task = Task(lane, tuple(calls), tuple(filter(None, (self.last.get(lane), *after))))
        self.tasks.append(task)
        self.last[lane] = task
        return task

    def in_order(self) -> Iterator[Call]:
        return (call for task in self.tasks for call in task.calls)
