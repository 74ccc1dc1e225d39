"""The work that no worker has yet."""

import collections

from .work import Map, Work


class Backlog(collections.deque[Work | Map]):
    """Any thread may `append`. All else is for the dispatcher."""

    def __init__(self) -> None:
        super().__init__()
        self._tasks_taken = 0

    def first(self) -> Work:
        work = self[0]
        if isinstance(work, Map):
            work = self[0] = work.take_span()
        return work

    def take(self, tasks: int) -> Work:
        """Removes the first tasks of the first work."""
        work = self.first()
        taken = work.split(tasks)
        if taken is work:
            self.popleft()
        if taken.number is None:
            taken.number = self._tasks_taken
            self._tasks_taken += tasks
        return taken

    def put_back(self, works: list[Work]) -> None:
        """Returns work to its old place, so that a task which waits for an earlier one cannot keep
        that from starting."""
        while self and self.first().number is not None:
            works.append(self.take(self.first().tasks))
        self.extendleft(sorted(works, key=lambda work: work.number or 0, reverse=True))
