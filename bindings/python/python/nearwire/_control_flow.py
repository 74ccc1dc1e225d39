"""Reads from a function's bytecode where its loops and its exceptions can lead."""

import builtins
import dis
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType, ModuleType
from typing import Any, NamedTuple

from ._errors import Error, TimedOut
from ._frames import RETURNS, STORES, mentions, targets

_JUMPS = {"JUMP_BACKWARD", "JUMP_BACKWARD_NO_INTERRUPT", "JUMP_FORWARD"}
_NO_NEXT = {*_JUMPS, *RETURNS, "RAISE_VARARGS", "RERAISE"}
_CANNOT_FAIL = {*_JUMPS, "EXTENDED_ARG", "NOP", "NOT_TAKEN"}
_CLEARING = {"EXTENDED_ARG", "POP_TOP", "STORE_FAST", "STORE_FAST_STORE_FAST", "SWAP"}
_LOOP_ENDS = {"END_FOR", "FOR_ITER", "POP_ITER", "POP_TOP"}


class _Flow:
    """The control-flow graph of one code object. Its nodes are the offsets of instructions."""

    def __init__(self, code: CodeType) -> None:
        bytecode: Any = dis.Bytecode(code)
        # Constants are left out. A reference to an inner function's code would make
        # `_frames.is_shared` take that function for a live closure.
        self.steps: dict[int, dis.Instruction] = {
            step.offset: step._replace(argval=None) if step.opname == "LOAD_CONST" else step
            for step in bytecode
        }
        self.following = dict(itertools.pairwise([*self.steps, len(code.co_code)]))
        self._handlers = {
            offset: entry.target
            for entry in bytecode.exception_entries
            for offset in range(entry.start, entry.end, 2)
        }

    def onward(self, offset: int) -> Iterator[dis.Instruction]:
        """The instructions in the order of the code, from the one at `offset`."""
        return (step for step in self.steps.values() if step.offset >= offset)

    def start_of(self, offset: int) -> int:
        """Where an instruction starts. A frame's offset can lie anywhere within one."""
        while offset > 0 and offset not in self.steps:
            offset -= 2
        return max(offset, 0)

    def next(self, offset: int) -> list[int]:
        """Where an instruction leads if it does not raise."""
        step = self.steps[offset]
        ways = [step.argval] if step.opcode in dis.hasjrel else []
        if step.opname not in _NO_NEXT and self.following[offset] in self.steps:
            ways.append(self.following[offset])
        return ways

    def handlers(self, offset: int) -> list[int]:
        """Where an exception at `offset` can go, from the innermost handler outwards."""
        found: list[int] = []
        while offset in self._handlers and self._handlers[offset] not in found:
            offset = self._handlers[offset]
            found.append(offset)
        return found

    def next_or_handler(self, offset: int) -> list[int]:
        """Where an instruction leads, whether or not it raises."""
        return self.next(offset) + self.handlers(offset)[:1]

    def clause(self, frame: FrameType, offset: int) -> tuple[list[type], int, int] | None:
        """The classes of the `except` clause at `offset`, and where a match and a miss lead.

        It is `None` unless the clause names only classes that are globals or belong to a module.
        """
        values: list[Any] = []
        steps = (step for step in self.onward(offset) if step.opname != "EXTENDED_ARG")
        for step in steps:
            if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
                values.append(frame.f_globals.get(step.argval, vars(builtins).get(step.argval)))
            elif step.opname == "LOAD_ATTR" and values and type(values[-1]) is ModuleType:
                values[-1] = vars(values[-1]).get(step.argval)
            elif step.opname == "CHECK_EXC_MATCH" and values:
                jump = next(steps)
                is_known = all(isinstance(value, type) for value in values)
                return (values, self.following[jump.offset], jump.argval) if is_known else None
            elif step.opname != "BUILD_TUPLE":
                break
        return None


_flow = functools.lru_cache(maxsize=64)(_Flow)


def _reach(starts: Iterable[int], ways: Callable[[int], Iterable[int]]) -> set[int]:
    """The offsets that can be reached from `starts`, where `ways` gives each one's successors."""
    waiting, seen = [*starts], set()
    while waiting:
        if (offset := waiting.pop()) not in seen:
            seen.add(offset)
            waiting += ways(offset)
    return seen


def is_read_after_failure(frame: FrameType, name: str, is_timeout: bool = False) -> bool:
    """Whether, if the present call of `frame` raises, `name` can be read before it is assigned.

    With `is_timeout`, only the `except` clauses that can catch a timeout are followed.
    """
    flow = _flow(frame.f_code)

    def ways(offset: int) -> list[int]:
        if _stores_to(flow.steps[offset], name):
            return []
        if is_timeout and (clause := flow.clause(frame, offset)):
            kinds, match, miss = clause
            if any(kind in TimedOut.__mro__ for kind in kinds):
                # A later clause may be for the plain `TimeoutError` of `asyncio.timeout`.
                is_last = TimeoutError in kinds or "TimeoutError" not in frame.f_code.co_names
                return [match] if is_last else [match, miss]
            is_for_cancellation = any(kind.__name__ == "CancelledError" for kind in kinds)
            return [match, miss] if is_for_cancellation else [miss]
        return flow.next_or_handler(offset)

    reached = _reach(flow.handlers(frame.f_lasti)[:1], ways)
    return any(_reads(frame.f_code, flow.steps[offset], name) for offset in reached)


def is_read_later(frame: FrameType, name: str) -> bool:
    """Whether, after the present call of `frame`, `name` can be read before it is assigned."""
    flow = _flow(frame.f_code)

    def ways(offset: int) -> list[int]:
        return [] if _stores_to(flow.steps[offset], name) else flow.next_or_handler(offset)

    reached = _reach([flow.start_of(frame.f_lasti)], ways)
    return any(_reads(frame.f_code, flow.steps[offset], name) for offset in reached)


def assigned_later_in_loop(frame: FrameType) -> tuple[str, ...]:
    """The variables that the loop around the present call of `frame` assigns only below that call.

    That is `job` in `while True: waiting.wait([rx]); job = rx.recv()`. At the call, such a variable
    can only have a value from an earlier iteration.
    """
    return _assigned_later_in_loop(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _assigned_later_in_loop(code: CodeType, offset: int) -> tuple[str, ...]:
    flow = _flow(code)
    call = flow.steps[flow.start_of(offset)]

    loop = _between(call.offset, [call.offset], flow.next_or_handler)
    stores = [flow.steps[offset] for offset in loop if _is_store(flow.steps[offset])]
    earlier = {_names(step)[0] for step in stores if _comes_before(step, call)}
    # A value from before the loop may be a job that the first iteration is still working on. A
    # constant, as in `job = None`, is not.
    earlier.update(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])
    for previous, step in itertools.pairwise(flow.steps.values()):
        if _is_store(step) and _comes_before(step, call) and previous.opname != "LOAD_CONST":
            earlier.add(_names(step)[0])
    return tuple(map(str, {_names(step)[0] for step in stores} - earlier))


def _comes_before(first: dis.Instruction, second: dis.Instruction) -> bool:
    """Whether one instruction belongs to an earlier statement of the source than another."""
    one, other = first.positions or dis.Positions(), second.positions or dis.Positions()
    if one.lineno != other.lineno:
        return (one.lineno or 0) < (other.lineno or 0)
    # Within a line, neither order alone is enough. The store of `job = f()` stands left of its
    # call, and Python repeats the condition of a `while` after the loop's body.
    return (one.col_offset or 0) <= (other.col_offset or 0) and first.offset < second.offset


def _between(start: int, ends: Iterable[int], ways: Callable[[int], Iterable[int]]) -> set[int]:
    """The offsets that lie on some path from `start` to one of `ends`."""
    reached = _reach([start], ways)
    predecessors: dict[int, list[int]] = {offset: [] for offset in reached}
    for offset in reached:
        for successor in ways(offset):
            predecessors[successor].append(offset)
    return _reach(reached.intersection(ends), predecessors.__getitem__)


def _names(step: dis.Instruction) -> tuple[object, ...]:
    # From Python 3.13 on, one instruction can do two loads or stores.
    return tuple(step.argval) if step.opname.count("FAST") == 2 else (step.argval,)


def _is_load(step: dis.Instruction) -> bool:
    return "LOAD" in step.opname and step.opname not in ("LOAD_ATTR", "LOAD_METHOD")


def _is_store(step: dis.Instruction) -> bool:
    return step.opname in STORES or step.opname.startswith("STORE_FAST")


def _stores_to(step: dis.Instruction, name: str) -> bool:
    return _is_store(step) and _names(step)[0] == name


def _reads(code: CodeType, step: dis.Instruction, name: str) -> bool:
    if step.opname == "LOAD_CONST":
        constant = code.co_consts[step.arg or 0]
        return type(constant) is CodeType and mentions(constant, name)
    return _is_load(step) and name in _names(step) and not _stores_to(step, name)


def is_ending_loop(frame: FrameType) -> bool:
    """Whether `frame` is at an instruction that lets go of the iterator of a `for` loop."""
    return dis.opname[frame.f_code.co_code[frame.f_lasti]] in _LOOP_ENDS


def is_unwinding(frame: FrameType) -> bool:
    """Whether `frame` is clearing up for an exception that it is about to raise again.

    From Python 3.12 on, that is how a comprehension that fails lets go of what it has gathered.
    """
    code = frame.f_code.co_code
    for offset in range(max(frame.f_lasti, 0), len(code), 2):
        if (step := dis.opname[code[offset]]) not in _CLEARING:
            return step == "RERAISE"
    return False


class CaughtLoop(NamedTuple):
    """A loop of receives, whose own function can catch an exception that leaves it."""

    store: int
    """The offset of the first store to the loop's variable. It tells a function's loops apart."""
    offsets: frozenset[int]
    """The offsets at which the function is still in the loop."""
    catches_only_our_errors: bool
    """Whether it catches nothing but errors of this package."""


def is_wrapper(frame: FrameType) -> bool:
    """Whether `frame` passes the result of its present call on to its caller."""
    code = frame.f_code
    if frame.f_globals.get("__package__") == __package__:
        # An `async for` has an iterator, which sees for itself how the loop ends.
        return code.co_name != "__anext__"
    flow = _flow(code)
    found = targets(code, frame.f_lasti)
    if not found.names:
        return _is_returned(flow, found.end)
    # As in `job = rx.recv(); return job`. If this function has a caught loop, that one counts.
    loads = (step for step in flow.steps.values() if _is_load(step))
    uses = (step.offset for step in loads if _names(step)[-1] in found.names)
    return any(_is_returned(flow, it) for it in uses) and caught_loop_around(frame) is None


def _is_returned(flow: _Flow, offset: int) -> bool:
    """Whether the code from `offset` runs straight to the `return` of something not constant."""
    previous = ""
    for step in flow.onward(offset):
        if step.opname == "RETURN_VALUE":
            return previous != "LOAD_CONST"
        if flow.next(step.offset) != [flow.following[step.offset]]:
            break
        previous = step.opname
    return False


def caught_loop_around(frame: FrameType) -> CaughtLoop | None:
    """The loop around the receive that `frame` is in, if its function can catch its exceptions.

    An example is `try: while True: job = rx.recv(); work(job)`, followed by an `except`.
    """
    flow = _flow(frame.f_code)
    store = _store_of(flow, frame)
    if store is None:
        return None
    name = _names(store)[0]
    stores = [
        it.offset for it in flow.steps.values() if "STORE" in it.opname and name in _names(it)
    ]
    loop = _loop_after(flow, store.offset, stores)
    if not loop:
        return None

    # Only a handler that covers both the store and the work after it counts. A `try` around the
    # receive alone, or around the work alone, is part of the loop's body.
    def is_idle(offset: int) -> bool:
        return offset == store.offset or flow.steps[offset].opname in _CANNOT_FAIL

    def until_work(offset: int) -> list[int]:
        return flow.next(offset) if is_idle(offset) else []

    first_work = [offset for offset in _reach([store.offset], until_work) if not is_idle(offset)]
    around_work = {handler for offset in first_work for handler in flow.handlers(offset)}
    handlers = [
        handler
        for handler in flow.handlers(store.offset)
        if handler in around_work and _can_end_loop(flow, frame.f_code, handler, loop)
    ]
    if not handlers:
        return None
    # A frame's offset can lie anywhere within an instruction.
    offsets = frozenset(it for start in loop for it in range(start, flow.following[start], 2))
    only_ours = all(_catches_only_our_errors(flow, frame, handler) for handler in handlers)
    return CaughtLoop(stores[0], offsets, only_ours)


def _store_of(flow: _Flow, frame: FrameType) -> dis.Instruction | None:
    """The store of the result of the present call, to a variable or to an attribute."""
    found = targets(frame.f_code, frame.f_lasti)
    if found.last_store is not None:
        return flow.steps[found.last_store]
    step = next(step for step in flow.onward(found.end) if not step.opname.startswith("LOAD"))
    return step if step.opname == "STORE_ATTR" else None


def _loop_after(flow: _Flow, start: int, stores: list[int]) -> set[int]:
    """The instructions that `start` leads to, and that lead to a store that can run again."""
    repeated = [store for store in stores if store in _reach(flow.next(store), flow.next)]
    return _between(start, repeated, flow.next)


def _can_end_loop(flow: _Flow, code: CodeType, handler: int, loop: set[int]) -> bool:
    """Whether a handler can put an end to an exception, and not go on with the loop."""
    if flow.steps[handler].opname != "PUSH_EXC_INFO":
        return False
    if flow.steps[flow.following[handler]].opname == "WITH_EXCEPT_START":
        # The bytecode does not show whether a `with` block swallows exceptions, and few do. It is
        # taken to if the code names `suppress`, or if only an exception can end the loop.
        is_endless = all(it in loop for offset in loop for it in flow.next(offset))
        return is_endless or "suppress" in code.co_names

    def goes_on(offset: int) -> bool:
        step = flow.steps[offset]
        return offset in loop or (step.opname == "JUMP_BACKWARD" and step.argval <= min(loop))

    reached = _reach([handler], lambda offset: [] if goes_on(offset) else flow.next(offset))
    steps = [flow.steps[offset] for offset in reached - loop]
    if any(step.opname in RETURNS or step.argval in ("exit", "SystemExit") for step in steps):
        return True
    return any(step.opname == "POP_EXCEPT" for step in steps) and not any(map(goes_on, reached))


def _catches_only_our_errors(flow: _Flow, frame: FrameType, handler: int) -> bool:
    offset = flow.following[handler]
    while clause := flow.clause(frame, offset):
        kinds, _, offset = clause
        if not all(issubclass(kind, Error) for kind in kinds):
            return False
    return flow.steps[offset].opname == "RERAISE"
