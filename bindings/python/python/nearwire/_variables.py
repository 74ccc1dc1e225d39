"""Reads the variables of running frames, and from their code, which will not be used again."""

import dis
import functools
import itertools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

# The flag of a function's code. It is as in `inspect`, which is slow to import.
_CO_OPTIMIZED = 1

# What can lie between a call, an `await` or a loop's step and the store of its result.
_PASSING = {
    "COPY",
    "END_SEND",
    "EXTENDED_ARG",
    "JUMP_BACKWARD_NO_INTERRUPT",
    "NOP",
    "NOT_TAKEN",
    "RESUME",
    "YIELD_VALUE",
}
_STORES = {"STORE_DEREF", "STORE_FAST", "STORE_GLOBAL", "STORE_NAME"}
_NO_NEXT = {
    "JUMP_BACKWARD",
    "JUMP_BACKWARD_NO_INTERRUPT",
    "JUMP_FORWARD",
    "RAISE_VARARGS",
    "RERAISE",
    "RETURN_CONST",
    "RETURN_VALUE",
}


class Targets(NamedTuple):
    """Where a result goes: `job` in `for job in rx` or in `job = await rx.recv()`."""

    names: tuple[str, ...]
    is_unpacked: bool
    last_store: int | None
    """The offset of the instruction that stores to the last name."""


@functools.lru_cache(maxsize=256)
def targets(code: CodeType, offset: int) -> Targets:
    """Those of the instruction at `offset`. There are none if its result is used otherwise."""
    names: list[str] = []
    is_unpacked = False
    last_store = None
    previous = ""
    for instruction in dis.get_instructions(code):
        step = instruction.opname
        # Python 3.11 can make a call in the first of its two instructions.
        is_same_call = previous == "PRECALL" and step == "CALL"
        previous = step
        if instruction.offset <= offset or is_same_call or step in _PASSING:
            continue
        if step == "UNPACK_SEQUENCE":
            is_unpacked = True
            continue
        if step in _STORES:
            names.append(instruction.argval)
        elif step == "STORE_FAST_STORE_FAST":
            names.extend(instruction.argval)
        elif step == "STORE_FAST_LOAD_FAST":
            names.append(instruction.argval[0])
        else:
            break
        last_store = instruction.offset
        if "LOAD" in step:
            break
    return Targets(tuple(names), is_unpacked, last_store)


@functools.lru_cache(maxsize=256)
def is_read_after_failure(code: CodeType, offset: int, name: str) -> bool:
    """Whether any way on from an exception at `offset` reads a variable before it stores to it."""
    bytecode: Any = dis.Bytecode(code)
    steps = {step.offset: step for step in bytecode}
    following = dict(itertools.pairwise(steps))

    def handlers(offset: int) -> list[int]:
        return [it.target for it in bytecode.exception_entries if it.start <= offset < it.end]

    waiting, seen = handlers(offset), set()
    while waiting:
        step = steps[waiting.pop()]
        if step.offset in seen:
            continue
        seen.add(step.offset)
        # From Python 3.13 on, one instruction can do two loads or stores.
        is_double = step.opname.count("FAST") == 2
        names = step.argval if is_double else (step.argval,)
        if (step.opname in _STORES or step.opname.startswith("STORE_FAST")) and names[0] == name:
            continue
        if "LOAD" in step.opname and step.opname != "LOAD_CONST" and name in names:
            return True
        waiting += handlers(step.offset)
        if step.opcode in dis.hasjrel:
            waiting.append(step.argval)
        if step.opname not in _NO_NEXT and step.offset in following:
            waiting.append(following[step.offset])
    return False


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, object]:
    """A copy of a running frame's variables, which leaves no reference to them behind."""
    shown = frame.f_locals
    copy = dict(shown)
    # Before Python 3.13, a function's frame keeps the dict that it showed. Unless the program has
    # that too, from `locals()`, it is emptied: the next look fills it again.
    if (
        frame.f_code.co_flags & _CO_OPTIMIZED
        and type(shown) is dict
        and sys.getrefcount(shown) <= 3
    ):
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return copy
