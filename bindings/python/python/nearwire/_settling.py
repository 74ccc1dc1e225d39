"""Settles jobs and requests that the program has finished with, but that Python still holds.

A loop's variable holds the last one while the loop waits for the next. A traceback holds the
variables of a handler that raised. Neither will be used again, whereas one that is also in a list,
or with another thread, may be. So each function here lists the references that do not count, and
`_held_only_by` compares them with the reference counts, as Python's garbage collector does.

Any reference that is not understood counts. The item then stays unsettled, which loses nothing.
"""

import collections
import gc
import sys
import time
from collections.abc import Iterable, Sequence
from types import CodeType, FrameType, TracebackType
from typing import NamedTuple

from . import _native, _signals
from ._control_flow import (
    assigned_later_in_loop,
    is_ending_loop,
    is_read_after_failure,
    is_read_later,
)
from ._frames import has_returned, is_shared, stack, targets, variables
from ._native import Message, Request

_Item = Message | Request

# The least time between two searches for kept tracebacks, in seconds.
SEARCH_PAUSE = 0.5
# How many references one search follows, and how many views may lie between a variable and an item.
_MAX_REFERENCES = 100_000
_MAX_VIEWS = 8
# The flags of generators, and of coroutines and async generators. `inspect` is slow to import.
_CO_GENERATOR = 0x20
_CO_ASYNCHRONOUS = 0x80 | 0x200


class _Site(NamedTuple):
    """A running frame, and the offset of the instruction that asks for the next item."""

    frame: FrameType
    offset: int
    can_time_out: bool = False
    is_wait_set: bool = False
    """Whether that instruction only waits, and the loop receives further down."""


class _Throttle:
    """Spaces out searches of the whole heap, so that they take at most 1% of the time."""

    def __init__(self, pause: float) -> None:
        self._pause = pause
        self._due = self._start = 0.0

    def is_due(self) -> bool:
        return time.monotonic() >= self._due

    def __enter__(self) -> None:
        self._start = time.thread_time()

    def __exit__(self, *exception: object) -> None:
        took = time.thread_time() - self._start
        self._due = time.monotonic() + max(self._pause, 100 * took)


_traceback_searches = _Throttle(SEARCH_PAUSE)
_tuple_searches = _Throttle(0.0)


def settle_idle(source: int, can_time_out: bool) -> None:
    """Settles the last item of each loop that is waiting in a receive on the end `source`."""
    sites = [_Site(frame, frame.f_lasti, can_time_out) for frame in stack(sys._getframe().f_back)]
    _settle(_held_only_by(_loop_variables(sites, source)), has_failed=False)
    if _tuple_searches.is_due() and _is_unpacking(sites, source):
        with _tuple_searches:
            references = _loop_variables(sites, source)
            references += _reused_tuple(references, holder_types={enumerate, zip})
            _settle(_held_only_by(references), has_failed=False)
    settle_tracebacks(sites, source)


def settle_at_wait_set(sources: Sequence[int], can_time_out: bool) -> None:
    """Settles the last items of each loop that is back at a wait set with the ends `sources`."""
    frames = stack(sys._getframe().f_back)
    sites = [_Site(frame, frame.f_lasti, can_time_out, is_wait_set=True) for frame in frames]
    for source in sources:
        references = _loop_variables(sites, source)
        _finish_iterations(references)
        _settle(_held_only_by(references), has_failed=False)
    settle_tracebacks()


def _finish_iterations(values: Iterable[object]) -> None:
    for job in _jobs_in(values):
        job._finish_iteration()


def settle_tracebacks(sites: Sequence[_Site] = (), source: int = 0) -> None:
    """Calls `settle_finished_calls`, if that has anything to find and has not run lately."""
    if _native._has_unsettled() and _traceback_searches.is_due():
        with _traceback_searches:
            settle_finished_calls(sites, source)


def is_end_of_loop(step: tuple[CodeType, int] | None) -> bool:
    """Whether the caller lets go of an iterator as its loop ends. `step` is where it took items.

    An iterator that has a name outlives its loop, and so does not see an exception that ends it.
    """
    frame = sys._getframe().f_back
    if frame is None or step is None:
        return False
    code, offset = step
    if code.co_varnames[:1] == (".0",) and code in frame.f_code.co_consts:
        # A comprehension is a function, which has the iterator as this argument.
        return True
    return is_ending_loop(frame) or (code is frame.f_code and offset == frame.f_lasti)


def settle_break(
    source: int, step: tuple[CodeType, int] | None, error: BaseException | None
) -> None:
    """Settles the last job of the caller's loop, which has ended well. It took jobs at `step`."""
    frame = sys._getframe().f_back
    sites = [_Site(frame, step[1])] if frame and step and step[0] is frame.f_code else []
    references = _loop_variables(sites, source)
    if _is_unpacking(sites, source):
        # The `enumerate` or `zip` that has the tuple is being freed, so the collector shows none.
        references += _reused_tuple(references, holder_types=set())
    references += _contents(_frames_of(error))
    _settle(_from(source, _held_only_by(references)), has_failed=False)


def settle_failure(source: int, error: BaseException) -> None:
    """Fails the items from `source` that a loop or a `with` block had when `error` left it."""
    if error.__traceback__ is None:
        return
    frame = error.__traceback__.tb_frame
    callees = _frames_of(error) - {frame}
    held = _held_only_by([*variables(frame).values(), *_contents(callees)])
    jobs = [item for item in _from(source, held) if isinstance(item, Message)]
    del held
    _settle(jobs, has_failed=True)
    # An `except` further out in the same frame may still answer a request.
    unused = [
        value
        for name, value in variables(frame).items()
        if _is_from(source, value)
        and not is_shared(frame, name)
        and not is_read_after_failure(frame, name)
    ]
    unused += _contents(callees)
    _settle(_from(source, _held_only_by(unused)), has_failed=True)


def settle_thread(error: BaseException) -> None:
    """Settles the items in the traceback of the exception that is ending this thread."""
    has_failed = _native._is_failure(error)
    if has_failed:
        # The loop that handed a job to this thread may still have it, and would take it for done.
        _settle(_jobs_in(_contents(_frames_of(error))), has_failed)
    _settle(_held_only_by(_contents(_frames_of(error))), has_failed)


def settle_finished_calls(sites: Sequence[_Site] = (), source: int = 0) -> None:
    """Settles what only kept tracebacks hold, alone or with the loop variables at `sites`."""
    frames = _native._objects_of(FrameType)
    # A traceback also keeps the callers of its frames, which may have returned since.
    ended_well = {frame for frame in frames if has_returned(frame)}
    for error in _native._objects_of(SystemExit):
        if not _native._is_failure(error) and not is_from_signal_handler(error):
            ended_well |= _frames_of(error)
    for dead, has_failed in [(ended_well, False), (frames, True)]:
        _settle(_held_only_by(_loop_variables(sites, source) + _contents(dead)), has_failed)


def jobs_in_main() -> list[Message]:
    """The jobs that only the main module's own variables hold."""
    namespace = getattr(sys.modules.get("__main__"), "__dict__", {})
    held = _held_only_by(
        [value for value in [*namespace.values()] if _item_under(value) is not None]
    )
    return [item for item in held if isinstance(item, Message)]


def is_consumer_raising(closing: GeneratorExit | None) -> bool:
    """Whether a generator may be closing because its consumer has raised."""
    if closing is not None and _native._is_failure(closing.__context__):
        return True
    # An asynchronous generator is closed by a task of its own, so its consumer is not known.
    if any(frame.f_code.co_flags & _CO_ASYNCHRONOUS for frame in _frames_of(closing)):
        return True
    for frame in stack(sys._getframe().f_back):
        if not frame.f_code.co_flags & _CO_GENERATOR:
            # An exception that passes through a frame notes the instruction, before any unwinding.
            entries = [each for each in gc.get_referrers(frame) if type(each) is TracebackType]
            is_raising = any(entry.tb_lasti == frame.f_lasti for entry in entries)
            # A generator that outlives its loop does not see an exception that ends the loop.
            return is_raising or not is_ending_loop(frame)
    return True


def is_from_signal_handler(error: BaseException) -> bool:
    """Whether `error` has interrupted the code that it ends, as an exit on SIGTERM does."""
    return _signals.has_handler_among(_frames_of(error))


def is_in_signal_handler() -> bool:
    """Whether the caller is a signal handler, or was called by one."""
    return _signals.has_handler_among(stack(sys._getframe().f_back))


class _JobLength(int):
    """What `recv_into` gives for a job. Its `watch` notices if an exception frees it."""

    watch: object

    def __reduce__(self) -> tuple[type[int], tuple[int]]:
        return int, (int(self),)


def job_length(size: int, watch: object) -> int:
    length = _JobLength(size)
    length.watch = watch
    return length


class _Watches(list["_native._FailureWatch"]):
    """In a frame it takes the place of a trace function, which a debugger may call."""

    def __call__(self, *event: object) -> None:
        pass


def watch_frame(frame: FrameType | None, watch: "_native._FailureWatch") -> None:
    """Makes a frame free `watch` with its variables, for a job whose object cannot hold it."""
    # This is a frame's only free attribute. A debugger that is using it keeps it.
    if frame is not None and isinstance(earlier := frame.f_trace or _Watches(), _Watches):
        frame.f_trace = _Watches([*(each for each in earlier if each.has_job), watch])
        watch.enter_frame()


def _settle(items: Iterable[_Item], has_failed: bool) -> None:
    for item in items:
        if isinstance(item, Message):
            item._settle(has_failed)
        else:
            item.dismiss()


def _from(source: int, items: Iterable[_Item]) -> list[_Item]:
    return [item for item in items if item._unsettled_source == source]


def _jobs_in(values: Iterable[object]) -> list[Message]:
    return [item for item in map(_item_under, values) if isinstance(item, Message)]


def _held_only_by(references: list[object]) -> list[_Item]:
    """The unsettled items that would be freed if one reference went for each entry of the list.

    The list is emptied. The caller must have no other reference of its own to what is in it.
    """
    waiting = collections.deque(references)
    references.clear()
    seen: collections.Counter[int] = collections.Counter()
    items = []
    # What this function's own variable and the call below add to a count.
    held = object()
    overhead = sys.getrefcount(held)
    for _ in range(_MAX_REFERENCES):
        if not waiting:
            break
        held = waiting.popleft()
        seen[id(held)] += 1
        if sys.getrefcount(held) - overhead != seen[id(held)]:
            continue
        if type(held) is Message or type(held) is Request:
            items.append(held)
        elif type(held) is not FrameType:
            waiting.extend(_referents(held))
    return [item for item in items if item._unsettled_source]


def _is_array(value: object) -> bool:
    return issubclass(type(value), getattr(sys.modules.get("numpy"), "ndarray", ()))


def _referents(value: object) -> list[object]:
    # The garbage collector does not know of an array's base.
    return [value.base] if _is_array(value) else gc.get_referents(value)  # type: ignore[attr-defined]


def _item_under(value: object) -> _Item | None:
    """The unsettled item that `value` is, or is a view of."""
    for _ in range(_MAX_VIEWS):
        if type(value) is Message or type(value) is Request:
            return value if value._unsettled_source else None
        is_view = type(value) is memoryview or type(value).__name__ == "managedbuffer"
        if not is_view and not _is_array(value):
            break
        value = next(iter(_referents(value)), None)
    return None


def _is_from(source: int, value: object) -> bool:
    item = _item_under(value)
    return item is not None and item._unsettled_source == source


def _loop_variables(sites: Sequence[_Site], source: int) -> list[object]:
    """The items from `source` in the variables that `sites` store to, and those frames' views."""
    references: list[object] = []
    for site in sites:
        frame = site.frame
        if site.is_wait_set:
            names = assigned_later_in_loop(frame)
        else:
            names = targets(frame.f_code, site.offset).names
        if not names:
            continue
        values = {
            name: value for name, value in variables(frame).items() if _is_from(source, value)
        }
        unused = {name: value for name, value in values.items() if _is_unused(site, name)}
        stored = [unused.pop(name) for name in {*names} if name in unused]
        items = {id(_item_under(value)) for value in stored}
        views = [value for value in unused.values() if id(value) not in items]
        references += stored + [view for view in views if id(_item_under(view)) in items]
    return references


def _is_unused(site: _Site, name: str) -> bool:
    """Whether nothing will read the present value of a variable."""
    if is_shared(site.frame, name) or (site.is_wait_set and is_read_later(site.frame, name)):
        return False
    return not (site.can_time_out and is_read_after_failure(site.frame, name, is_timeout=True))


def _is_unpacking(sites: Sequence[_Site], source: int) -> bool:
    unpacking = [site for site in sites if targets(site.frame.f_code, site.offset).is_unpacked]
    return bool(_loop_variables(unpacking, source))


def _reused_tuple(references: list[object], holder_types: set[type]) -> list[object]:
    """The last result of `enumerate` or `zip`, which they keep so that they can fill it again."""
    tuples = [each for each in gc.get_referrers(references[0]) if type(each) is tuple]
    for index in range(len(tuples)):
        holders = {type(each) for each in gc.get_referrers(tuples[index]) if each is not tuples}
        if holders <= holder_types and bool(holders) == bool(holder_types):
            return [tuples[index]]
    return []


def _frames_of(error: BaseException | None) -> set[FrameType]:
    frames = set()
    entry = None if error is None else error.__traceback__
    while entry is not None:
        frames.add(entry.tb_frame)
        entry = entry.tb_next
    return frames


def _contents(frames: Iterable[FrameType]) -> list[object]:
    """The variables of those frames whose calls are over. The collector shows no others."""
    return gc.get_referents(*frames)
