"""What the sender and the publisher of `nearwire.aio` share: sending, and a close that waits."""

from __future__ import annotations

import asyncio
import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeVar

from . import _native
from ._async_content import _SendsContent
from ._async_end import _Outgoing, _running_task
from ._errors import Closed, Error, Full, PeerLost, TimedOut
from ._native import Loan

if TYPE_CHECKING:
    from numpy.typing import DTypeLike

    from ._native import _Buffer, _Shape

_In = TypeVar("_In", bound=_native.Sender | _native.Publisher)

# How long a close may wait for the peer, in seconds.
_LINGER = 5.0


class _Sink(_Outgoing[_In], _SendsContent):
    # Whether a call has told the program that the other side has gone.
    _has_reported_loss = False

    def _set_alarm(self, alarm: _native._Alarm, began: float) -> None:
        self.end._set_alarm(alarm)

    async def _send(self, attempt: Callable[[_In], None], timeout: float | None) -> None:
        await self._call(attempt, timeout)

    async def _call(self, attempt: Callable[[_In], None], timeout: float | None) -> None:
        try:
            await self._run(timeout, self._retry, attempt)
        except (Closed, PeerLost):
            self._has_reported_loss = True
            raise

    async def send(self, data: _Buffer, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends any buffer, and waits for room."""
        await self._send(lambda end: end.send(data, tag=tag, timeout=0), timeout)

    def try_send(self, data: _Buffer, *, tag: int = 0) -> None:
        """Like `send`, but raises `Full` instead of waiting."""
        self._try_send(lambda end: end.try_send(data, tag=tag))

    def _try_send(self, attempt: Callable[[_In], None]) -> None:
        if self._turn.locked() and not self._closed:
            _native._count_error()
            raise Full(f"{self.end}: an earlier send is waiting for room")
        try:
            attempt(self.end)
        except (Closed, PeerLost):
            self._has_reported_loss = True
            raise

    async def send_batch(
        self, messages: Sequence[_Buffer], *, timeout: float | None = None
    ) -> None:
        """Sends each buffer as a message, with no other task's in between.

        If one is too large, none is sent. After a timeout, `TimedOut.sent` says how many went.
        """
        batch = _native._Batch(messages)
        try:
            await self._send(lambda end: end._try_send_batch(batch), timeout)
        except (TimedOut, asyncio.CancelledError) as error:
            if batch.sent:
                self._finish_later()
            if isinstance(error, TimedOut):
                error.sent = batch.sent
            raise

    def _finish_later(self) -> None:
        """Has a task send the rest of a message of which a byte stream took only a part."""

    async def send_loan(self, loan: Loan, *, tag: int = 0, timeout: float | None = None) -> None:
        """Sends a loan, and waits for room."""
        await self._send(lambda end: end.send_loan(loan, tag=tag, timeout=0), timeout)

    async def _send_content(
        self, kind: str, value: Any, meta: Any, tag: int, timeout: float | None
    ) -> None:
        packed: bytes | Loan | None = None

        def attempt(end: _In) -> None:
            nonlocal packed
            packed = end._pack(kind, value, meta) if packed is None else packed
            if isinstance(packed, Loan):
                end.send_loan(packed, tag=tag, timeout=0)
            else:
                end.send(packed, tag=tag, timeout=0)

        await self._send(attempt, timeout)

    def loan(self, size: int) -> Loan:
        """Lends `size` bytes to fill in place."""
        return self.end.loan(size)

    def loan_array(self, shape: _Shape, dtype: DTypeLike) -> Loan:
        """Lends an array to fill in place, through `loan.array`."""
        return self.end.loan_array(shape, dtype)

    def loan_arrays(self, shapes: Mapping[str, tuple[_Shape, DTypeLike]], meta: Any = None) -> Loan:
        """Lends arrays to fill in place, through `loan.arrays`."""
        return self.end.loan_arrays(shapes, meta)

    async def flush(self, timeout: float | None = None) -> None:
        """Finishes a message that was cut short. On nats://, waits until a server has all."""
        await self._call(lambda end: end.flush(0), timeout)

    async def _flush(self) -> None:
        await self._retry(lambda end: end.flush(0))

    async def _hand_over(self) -> None:
        """Does the waiting that a close would do."""
        await self._flush()

    def abort(self) -> None:
        """Leaves as an end that failed: the other side gets all that was sent, then `PeerLost`."""
        self._end_waits()
        if self._end is not None:
            self._end.abort()

    async def aclose(self) -> None:
        await self._close_within(_LINGER, has_failed=False)

    async def __aexit__(self, kind: object, error: object, traceback: object) -> None:
        if isinstance(error, asyncio.CancelledError | KeyboardInterrupt):
            await self._close_within(_native._INTERRUPTED_LINGER, has_failed=True)
        elif isinstance(error, GeneratorExit) and _running_task() is None:
            await super().__aexit__(kind, error, traceback)
        else:
            await self._close_within(_LINGER, _native._is_failure(error))

    async def _close_within(self, linger: float, has_failed: bool) -> None:
        if self._is_sending():
            # The waiting send will raise `Closed`, which reports the loss.
            with contextlib.suppress(Error):
                self._close_now(has_failed)
            return
        try:
            if self._end is not None and not self._closed:
                await self._run(linger, self._hand_over)
        except TimedOut:
            # The close below raises if this has lost a message.
            pass
        except Error:
            # The library reports a loss only once, so the close below will not repeat this error.
            if not has_failed and not self._has_reported_loss:
                raise
        except BaseException:
            has_failed = True
            raise
        finally:
            self._close_now(has_failed)

    def _is_sending(self) -> bool:
        return self._turn.locked()

    def _close_now(self, has_failed: bool) -> None:
        self._end_waits()
        if self._end is not None:
            self._end._close_now(has_failed)
