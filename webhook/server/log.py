"""Structured logging: one JSON object per line on standard output. No line contains a pod manifest or a private key."""

import asyncio
import logging
import sys
import traceback
from datetime import UTC, datetime

import msgspec

_FLUSH_INTERVAL_SECONDS = 0.02
_encode_json_into = msgspec.json.Encoder().encode_into


class DecisionLine(msgspec.Struct, rename="camel", omit_defaults=True, gc=False, tag_field="msg", tag="decision"):
    """The log line for one review. The attribute names, in camel case, are the public JSON keys."""

    time: datetime
    level: str
    endpoint: str
    outcome: str
    uid: str
    kind: str
    namespace: str
    name: str
    user: str
    dry_run: bool = False
    rules: tuple[str, ...] = ()
    findings: tuple[str, ...] = ()
    skipped: tuple[str, ...] = ()
    dropped_levels: tuple[str, ...] = ()


class BufferedLogWriter:
    """Buffers log lines briefly, so that one write covers many decisions and delays no response."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def write_line(self, line: object) -> None:
        """Buffer `line` and schedule a flush. Requires a running event loop."""
        if not self._buffer:
            asyncio.get_running_loop().call_later(_FLUSH_INTERVAL_SECONDS, self.flush)
        self.append_line(line)

    def append_line(self, line: object) -> None:
        """Buffer `line` without scheduling a flush."""
        _encode_json_into(line, self._buffer, -1)
        self._buffer += b"\n"

    def flush(self) -> None:
        pending, self._buffer = self._buffer, bytearray()
        try:
            sys.stdout.buffer.write(pending)
            sys.stdout.buffer.flush()
        except OSError:  # A full disk or a closed pipe must not stop admission.
            return


log_writer = BufferedLogWriter()


class _JsonLogHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        line = {"msg": record.getMessage(), "time": datetime.now(UTC), "level": record.levelname.lower()}
        if record.exc_info and record.exc_info[0]:
            # Omit the exception's message, which may quote a pod.
            line["error"] = record.exc_info[0].__name__
            line["stack"] = "".join(traceback.format_tb(record.exc_info[2]))
        log_writer.append_line(line)
        log_writer.flush()


def configure_logging() -> None:
    logging.basicConfig(level=logging.WARNING, handlers=[_JsonLogHandler()], force=True)
    logging.getLogger("webhook").setLevel(logging.INFO)
