"""The listener's timeouts, shortened for the tests, and its shutdown."""

import asyncio

import pytest

from webhook.sandbox.processes import allocate_port
from webhook.server import app, listener

REQUEST_HEADERS = b"POST /mutate HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n"


class BodyLengthHandler:
    async def handle_review(self, _endpoint, body):
        return 200, b"%d" % len(body)


def run_with_listener(scenario):
    """Start a listener, connect to it, and return the result of `scenario(server, reader, writer)`."""

    async def run_scenario():
        server = listener.Listener(app.create_review_app(BodyLengthHandler()), "127.0.0.1", port := allocate_port())
        listen_task = asyncio.create_task(server.listen())
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        try:
            return await asyncio.wait_for(scenario(server, reader, writer), 30)
        finally:
            writer.close()
            server.stop()
            await listen_task

    return asyncio.run(run_scenario())


@pytest.mark.parametrize("partial_request", [b"", b"POST / HT", REQUEST_HEADERS % 5])
def test_listener_closes_connection_when_no_request_completes(monkeypatch, partial_request):
    async def send_incomplete_request(_, reader, writer):
        writer.write(partial_request)
        return await reader.read()

    monkeypatch.setattr(listener, "IDLE_TIMEOUT_SECONDS", 0.2)
    assert run_with_listener(send_incomplete_request) == b""


def test_listener_returns_408_and_releases_semaphore_when_large_body_stalls(monkeypatch):
    async def send_incomplete_request(server, reader, writer):
        writer.write(REQUEST_HEADERS % 9_000_000 + bytes(1_000_000))
        first_status_line = await reader.readline()
        monkeypatch.undo()
        second_reader, second_writer = await asyncio.open_connection(*writer.get_extra_info("peername"))
        second_writer.write(REQUEST_HEADERS % 5_000_000 + bytes(5_000_000))
        status_lines = first_status_line, await second_reader.readline()
        second_writer.close()
        return status_lines

    monkeypatch.setattr(app, "_BODY_READ_TIMEOUT_SECONDS", 0.2)
    assert run_with_listener(send_incomplete_request) == (b"HTTP/1.1 408 Request Timeout\r\n", b"HTTP/1.1 200 OK\r\n")


@pytest.mark.parametrize(
    ("content_length", "expected"),
    [(b"%d" % (app.MAX_BODY_BYTES + 1), b"413"), (b"0" * 5000 + b"2", b"200"), (b"0", b"200")],
    ids=["above-limit", "leading-zeros", "empty"],
)
def test_listener_checks_content_length_before_receiving_body(content_length, expected):
    async def send_request(_, reader, writer):
        writer.write(REQUEST_HEADERS.replace(b"%d", content_length) + (b"{}" if content_length[:2] == b"00" else b""))
        return await reader.readline()

    assert run_with_listener(send_request).split()[1] == expected


def test_listener_completes_in_flight_request_when_stopped():
    async def send_body_after_stop(server, reader, writer):
        writer.write(REQUEST_HEADERS.replace(b"Host", b"Expect: 100-continue\r\nHost") % 3)
        await reader.readuntil(b"\r\n\r\n")
        server.stop()
        while server.servers[0].is_serving():  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        writer.write(b"abc")
        return await reader.read()

    assert run_with_listener(send_body_after_stop).endswith(b"connection: close\r\n\r\n3")
