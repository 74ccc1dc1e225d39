"""Opens the ends among the arguments of a forked `Process` again, as unpickling them does
under the other start methods."""

import os
import sys
from typing import Any

from ._native import Client, Publisher, Sender

# How many objects are searched for ends, and how deep in tuples, lists and dicts.
_MOST_OBJECTS = 10_000
_DEEPEST = 5


def install() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    # The new `Process` becomes the current one only later, just before it runs these hooks.
    if (util := sys.modules.get("multiprocessing.util")) is not None:
        util.register_after_fork(_reopen_arguments, lambda reopen: reopen())


def _reopen_arguments() -> None:
    process = sys.modules["multiprocessing.process"].current_process()
    _Search().replace_in(vars(process), _DEEPEST)


class _Search:
    def __init__(self) -> None:
        self._objects_left = _MOST_OBJECTS
        self._reopened: dict[object, object] = {}

    def replace_in(self, value: Any, depth: int) -> Any:
        """The value with its inherited ends replaced. Lists and dicts are changed in place."""
        kind = type(value)
        if kind in (Sender, Publisher, Client) and value._can_reopen and value._is_inherited:
            if value not in self._reopened:
                self._reopened[value] = kind(value.address)
            return self._reopened[value]
        if kind not in (tuple, list, dict) or depth == 0 or len(value) > self._objects_left:
            return value
        self._objects_left -= len(value)
        for key, item in [*(value.items() if kind is dict else enumerate(value))]:
            if (new := self.replace_in(item, depth - 1)) is item:
                continue
            if kind is tuple:
                value = (*value[:key], new, *value[key + 1 :])
            else:
                value[key] = new
        return value
