"""Decodes watch events, and verifies that a resumed watch continues the history that its informer has seen.

After an etcd restore, revision numbers are used a second time. Suppose that an informer has seen revision 900, and the
backup ends at 500. The API server accepts a watch from 900, and reports nothing until new writes pass that revision. So
the informer would retain the lost writes 501 to 900, and miss the new ones, without any error. If etcd has passed 900
by the time of the reconnect, even a comparison of the revisions shows nothing.

A restore interrupts every watch. After an interruption, an informer therefore resumes from just before its last event,
and expects to receive that event again. If it does, the history is the same, at the cost of one event instead of a
list. If it does not, or if it has had no event since its list, it lists again. A kind that is expensive to list
has frequent events.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, AsyncIterator
from typing import NamedTuple

import msgspec

from webhook.api.meta import PartialStruct
from webhook.cluster.client import ApiError, ApiStatus

# The API server sends past events at once, so this only allows for its load.
_REPLAY_TIMEOUT_SECONDS = 5


class HistoryError(ApiError):
    """An interrupted watch cannot be shown to continue the same history, so the informer must list again."""

    def __init__(self, cause: str) -> None:
        super().__init__(0, f"cannot rule out an etcd restore during an interruption, since {cause}; listing again")


class WatchEvent(PartialStruct):
    type: str
    object: msgspec.Raw


_decode_event = msgspec.json.Decoder(WatchEvent).decode


def decode_watch_event(line: bytes) -> WatchEvent:
    """Decode one line of a watch. Raise ApiError for an ERROR event."""
    event = _decode_event(line)
    if event.type == "ERROR":
        raise msgspec.json.decode(event.object, type=ApiStatus).to_error()
    return event


async def iter_lines(chunks: AsyncIterator[bytes]) -> AsyncGenerator[bytes, None]:
    partial_line = b""
    async for chunk in chunks:
        *lines, partial_line = (partial_line + chunk).split(b"\n")
        for line in filter(None, lines):
            yield line


class LastEvent(NamedTuple):
    """An informer's most recent event other than a bookmark, and the resourceVersion that it had reached before."""

    preceding_version: str
    line: bytes

    async def verify_replay(self, lines: AsyncIterator[bytes]) -> None:
        """Consume the first event of a watch from `preceding_version`. Raise HistoryError unless it is this event."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_REPLAY_TIMEOUT_SECONDS):
                if (line := await anext(lines, None)) is None:
                    raise ApiError(0, "the API server closed the watch before its first event")
                if line == self.line:
                    return
                decode_watch_event(line)
        raise HistoryError("the API server did not replay the last event")
