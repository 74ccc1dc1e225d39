"""The process pool behind `nearwire.Executor`.

```text
 the program's threads    the dispatcher's thread           each worker process
┌────────────────────┐   ┌───────────────────────┐  tasks  ┌───────────────────┐
│ submit, map        │──▶│ the backlog           │────────▶│ claims a ticket,  │
│                    │   │ each worker's tickets │◀────────│ runs its task     │
│ futures, iterators │◀──│                       │ results └─────────┬─────────┘
└────────────────────┘   └───────────┬───────────┘                   │
                                     └─── revokes ──▶ board ◀── claims, logs
```

Each task that is sent to a worker has a ticket, and the worker claims that on their shared board
before it touches the task. So the dispatcher can send short tasks ahead, or in batches, and take
back those that have not started. It also knows exactly which task a dead worker had. The results
of a batch go to a log on the board first, where they outlive their worker.

Each module imports only from those below it.

| Module | Holds |
| --- | --- |
| `executor` | The public class |
| `shutdown` | Waits for a pool to end, also at the exit and through Ctrl-C |
| `dispatcher` | The thread that does all the sending and receiving |
| `idle` | How it waits while there is no task |
| `control` | What the program's threads share with it |
| `shortcut` | Lends a worker to a program that waits for each result in turn |
| `backlog` | The work that waits |
| `scheduling` | Which worker gets the next task, and how many at once |
| `workers` | Starts workers, reaps them, and decides when the pool is broken |
| `connection` | The parent's side of one worker: its channel, board and tickets |
| `child` | What a worker process runs |
| `work` | A call or a `map`, from its arguments to its results |
| `protocol`, `errors` | The messages and their pickling; the pool's exceptions |
"""
