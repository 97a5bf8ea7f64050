"""Servers and load that run in a background thread during a test."""

import threading
from contextlib import contextmanager
from http.server import ThreadingHTTPServer

from tests.support.wait import wait_until


class BackgroundServerMixin:
    """Makes a `socketserver` server a context manager that serves from a daemon thread."""

    daemon_threads = True

    def __enter__(self):
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()
        return self

    def __exit__(self, *_):
        self.shutdown()
        self.server_close()


class BackgroundHttpServer(BackgroundServerMixin, ThreadingHTTPServer):
    pass


@contextmanager
def create_pods_in_background(create_pod, responses, *, batch_size, timeout):
    """Call `create_pod` repeatedly while the block runs, and then assert that no pod was denied.

    `create_pod` must append to `responses`. Yields a function that waits up to `timeout` seconds for more pods,
    `batch_size` by default.
    """
    stop_event = threading.Event()

    def create_pods():
        while not stop_event.wait(0.03) and len(responses) < 10_000:
            create_pod()

    def wait_for_more_pods(count=batch_size):
        target_count = len(responses) + count
        wait_until(lambda: len(responses) >= target_count, timeout)

    thread = threading.Thread(target=create_pods)
    thread.start()
    try:
        wait_for_more_pods(5)
        yield wait_for_more_pods
        wait_for_more_pods()
    finally:
        stop_event.set()
        thread.join()
    print(f"{len(responses)} pods were created in the background")
    assert [response.message for response in responses if not response.ok] == []
