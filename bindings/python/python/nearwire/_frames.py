"""Reads the variables of running frames, and from their code, what stores to or shares them."""

import dis
import functools
import sys
from collections.abc import Iterator
from types import CodeType, FrameType, FunctionType
from typing import NamedTuple

# `inspect.CO_OPTIMIZED`, which marks the code of a function. `inspect` is slow to import.
_CO_OPTIMIZED = 1

# The instructions between a call, an `await` or a loop's step and the store of its result.
_BEFORE_STORE = {
    "COPY",
    "END_SEND",
    "EXTENDED_ARG",
    "JUMP_BACKWARD_NO_INTERRUPT",
    "NOP",
    "NOT_TAKEN",
    "RESUME",
    "YIELD_VALUE",
}
STORES = {"STORE_DEREF", "STORE_FAST", "STORE_GLOBAL", "STORE_NAME"}
RETURNS = {"RETURN_CONST", "RETURN_VALUE"}


class Targets(NamedTuple):
    """Where a result goes: `job` in `for job in rx` or in `job = await rx.recv()`."""

    names: tuple[str, ...]
    is_unpacked: bool
    last_store: int | None
    """The offset of the instruction that stores to the last name."""
    end: int
    """The offset of the instruction at which the search for names ended."""


@functools.lru_cache(maxsize=256)
def targets(code: CodeType, offset: int) -> Targets:
    """The variables that get the result of the instruction at `offset`. There may be none."""
    names: list[str] = []
    is_unpacked = False
    last_store = None
    previous = ""
    for instruction in dis.get_instructions(code):
        step = instruction.opname
        # Python 3.11 can make a call in the first of its two instructions.
        is_same_call = previous == "PRECALL" and step == "CALL"
        previous = step
        if instruction.offset <= offset or is_same_call or step in _BEFORE_STORE:
            continue
        if step == "UNPACK_SEQUENCE":
            is_unpacked = True
            continue
        if step in STORES:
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
    return Targets(tuple(names), is_unpacked, last_store, instruction.offset)


def is_shared(frame: FrameType, name: str) -> bool:
    """Whether other code than that of `frame` can read one of its variables."""
    code = frame.f_code
    if name in code.co_cellvars:
        return _has_reader(code, name)
    if code.co_flags & _CO_OPTIMIZED:
        # Any other name is a global, or belongs to a function further out.
        return name not in code.co_varnames
    # At a prompt, the functions of a module are not part of its running code.
    functions = [each for each in [*frame.f_globals.values()] if type(each) is FunctionType]
    return _has_reader(code, name) or any(
        each.__globals__ is frame.f_globals and mentions(each.__code__, name) for each in functions
    )


def mentions(code: CodeType, name: str) -> bool:
    """Whether `code`, or code within it, can read a variable `name` of the code around it."""
    return name in code.co_freevars or _loads_global(code, name)


def _loads_global(code: CodeType, name: str) -> bool:
    if name in code.co_names and any(
        step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval == name
        for step in dis.get_instructions(code)
    ):
        return True
    return any(_loads_global(code.co_consts[index], name) for index in _inner(code))


def _has_reader(code: CodeType, name: str) -> bool:
    """Whether a live closure of `code` reads `name`. A finished comprehension does not count."""
    return any(
        _is_in_use(code, index) and mentions(code.co_consts[index], name) for index in _inner(code)
    )


def _is_in_use(code: CodeType, index: int) -> bool:
    """Whether a function or a frame may exist for the code at `index` in the constants of `code`.

    Either has a reference to that code, beside the one that the tuple of constants has.
    """
    if _references(code.co_consts, index) > _references((object(),), 0):
        return True
    inner = code.co_consts[index]
    return any(_is_in_use(inner, each) for each in _inner(inner))


def _references(values: tuple[object, ...], index: int) -> int:
    return sys.getrefcount(values[index])


def _inner(code: CodeType) -> list[int]:
    """The indexes of those constants that are code."""
    return [index for index, value in enumerate(code.co_consts) if type(value) is CodeType]


def has_returned(frame: FrameType) -> bool:
    return frame.f_lasti >= 0 and dis.opname[frame.f_code.co_code[frame.f_lasti]] in RETURNS


def stack(frame: FrameType | None) -> Iterator[FrameType]:
    """A frame and its callers."""
    while frame is not None:
        yield frame
        frame = frame.f_back


def variables(frame: FrameType) -> dict[str, object]:
    """A copy of a running frame's variables, which leaves no reference to them behind."""
    shown = frame.f_locals
    copy = dict(shown)
    # Before Python 3.13, a function's frame keeps the dict that `f_locals` gave, which would keep
    # a job alive. So it is emptied, unless the program has it too, from `locals()`.
    if (
        frame.f_code.co_flags & _CO_OPTIMIZED
        and type(shown) is dict
        and sys.getrefcount(shown) <= 3
    ):
        code = frame.f_code
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            shown.pop(name, None)
    return copy
