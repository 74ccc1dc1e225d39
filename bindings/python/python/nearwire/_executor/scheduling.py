"""Which worker gets the next task, how many it gets at once, and when it must give some back."""

import math

from .connection import Worker
from .work import Work

# All times are in seconds. A batch should take this long, which makes its messages a small part.
_BATCH_TIME = 0.002
_LARGEST_BATCH = 8192
# A worker gets its next message ahead if its tasks are shorter than the first time, and many
# messages if they are shorter than the second.
_SHORT = 0.025
_TINY = 0.0002
_MOST_AHEAD = 32
# A larger message waits for an idle worker, since it would cost a copy to take it back.
LARGEST_AHEAD = 8 << 20
# A worker that has not answered for the first time gives back what it has not started, if another
# is idle. After the second it does so in any case, so that those tasks can be cancelled again.
_PATIENCE_BESIDE_IDLE = 0.001
PATIENCE = 0.05
# The most functions whose times are remembered.
_MOST_KINDS = 1024


class Scheduler:
    def __init__(self, max_workers: int, max_tasks_per_child: int | None) -> None:
        self._max_workers = max_workers
        self._most_tasks = max_tasks_per_child
        self._seconds: dict[int, float] = {}

    def note_time(self, kind: int, seconds: float) -> None:
        """Notes how long the last task of some kind took."""
        if len(self._seconds) == _MOST_KINDS:
            self._seconds.clear()
        self._seconds[kind] = max(seconds, 1e-9)

    def _time_of(self, work: Work) -> float:
        return self._seconds.get(work.kind, math.inf)

    def worker_to_lend(self, workers: list[Worker]) -> Worker | None:
        """In an idle pool, the one that would get the next task. Lent tasks are not counted."""
        return self.idle_worker(workers, 0) if self._most_tasks is None else None

    def is_spent(self, worker: Worker) -> bool:
        return worker.finished == self._most_tasks

    def _room(self, worker: Worker) -> int:
        if self._most_tasks is None:
            return _LARGEST_BATCH
        return min(self._most_tasks - worker.finished - worker.count_assigned(), _LARGEST_BATCH)

    @staticmethod
    def idle_worker(workers: list[Worker], now: float) -> Worker | None:
        """The first that is idle, or else one that is still starting."""
        starting = None
        for worker in workers:
            if not worker.assigned and worker.held_until <= now:
                if worker.is_ready:
                    return worker
                starting = starting or worker
        return starting

    def busy_worker(self, workers: list[Worker], work: Work, now: float) -> Worker | None:
        """One that should get `work` ahead, so that it need not wait for it later."""
        seconds = self._time_of(work)
        # Work that was taken back is older than what the workers have, and must not wait for that.
        if seconds >= _SHORT or work.number is not None:
            return None
        fewest = _MOST_AHEAD if seconds < _TINY and work.tasks == 1 else 2
        chosen = None
        for worker in workers:
            if (
                0 < len(worker.assigned) < fewest
                and worker.is_ready
                and worker.held_until <= now
                and self._time_of(worker.assigned[0]) < _SHORT
                and (len(worker.assigned) == 1 or worker.last_size < LARGEST_AHEAD / _MOST_AHEAD)
                and self._room(worker)
            ):
                chosen, fewest = worker, len(worker.assigned)
        return chosen

    def batch_size(self, worker: Worker, work: Work) -> int:
        if work.tasks == 1:
            return 1
        share = math.ceil(work.tasks / self._max_workers)
        return max(min(int(_BATCH_TIME / self._time_of(work)), share, self._room(worker)), 1)

    @staticmethod
    def revoke_time(worker: Worker, is_any_idle: bool, now: float) -> float:
        """When a worker with unclaimed work must give that back, or this must be asked again."""
        patience = _PATIENCE_BESIDE_IDLE if is_any_idle else PATIENCE
        if worker.has_claimed():
            return worker.last_active + patience
        if not worker.is_ready:
            return worker.last_active + patience if is_any_idle else math.inf
        # It has most likely just not run yet. Nothing will say when it has claimed its first task.
        if worker.count_assigned() > 1:
            return min(worker.last_active + PATIENCE, now + patience)
        return worker.last_active + PATIENCE if is_any_idle else math.inf
