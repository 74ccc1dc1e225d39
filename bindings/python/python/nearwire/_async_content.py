"""The calls of `nearwire.aio` that send parts, arrays, objects and tables."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ._native import Message, _Array, _Buffer, _Table


class _SendsContent:
    async def _send_content(
        self, kind: str, value: Any, meta: Any, tag: int, timeout: float | None
    ) -> None:
        raise NotImplementedError

    async def send_parts(
        self, parts: Iterable[_Buffer], *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends several buffers as one message, for `Message.parts`."""
        await self._send_content("parts", parts, None, tag, timeout)

    async def send_array(
        self, array: _Array, *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends a NumPy array, or any tensor on the CPU, with its shape and type."""
        await self._send_content("array", array, None, tag, timeout)

    async def send_arrays(
        self,
        arrays: Mapping[str, _Array],
        meta: Any = None,
        *,
        tag: int = 0,
        timeout: float | None = None,
    ) -> None:
        """Sends arrays by name, for `Message.arrays`. `meta` is anything that JSON can hold."""
        await self._send_content("arrays", arrays, meta, tag, timeout)

    async def send_object(self, value: Any, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends anything that pickles, for `recv_object`."""
        await self._send_content("object", value, None, tag, timeout)

    async def send_table(
        self, table: _Table, *, tag: int = 0, timeout: float | None = None
    ) -> None:
        """Sends a table from pandas, Polars, pyarrow or the like, for `Message.table`."""
        await self._send_content("table", table, None, tag, timeout)


class _CallsWithContent:
    async def _call_with(self, kind: str, value: Any, meta: Any, timeout: float | None) -> Message:
        raise NotImplementedError

    async def call_parts(self, parts: Iterable[_Buffer], timeout: float | None = None) -> Message:
        """Like `call`, with several buffers."""
        return await self._call_with("parts", parts, None, timeout)

    async def call_array(self, array: _Array, timeout: float | None = None) -> Message:
        """Like `call`, with a copy of an array or a tensor."""
        return await self._call_with("array", array, None, timeout)

    async def call_arrays(
        self, arrays: Mapping[str, _Array], meta: Any = None, timeout: float | None = None
    ) -> Message:
        """Like `call`, with arrays by name and their metadata."""
        return await self._call_with("arrays", arrays, meta, timeout)

    async def call_object(self, value: Any, timeout: float | None = None) -> Message:
        """Like `call`, with anything that pickles."""
        return await self._call_with("object", value, None, timeout)

    async def call_table(self, table: _Table, timeout: float | None = None) -> Message:
        """Like `call`, with a table."""
        return await self._call_with("table", table, None, timeout)
