"""Child processes that never outlive their parent."""

import random
import socket
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar

from webhook.errors import PodwrightError

T = TypeVar("T")

# Below the kernel's ephemeral port range, so that no outgoing connection takes a port before its server binds it.
_PORT_RANGE = range(15_000, 32_000)
_allocated_ports: set[int] = set()


class SandboxError(PodwrightError):
    pass


def allocate_port() -> int:
    """Return a free loopback port that this process has not allocated before."""
    for port in random.SystemRandom().sample(_PORT_RANGE, 200):
        with socket.socket() as probe:
            try:
                probe.bind(("127.0.0.1", port))
            except OSError:
                continue
        if port not in _allocated_ports:
            _allocated_ports.add(port)
            return port
    raise SandboxError("found no free port on 127.0.0.1")


def wait_for(description: str, condition: Callable[[], T | None], timeout: float = 60) -> T:
    """Poll `condition` and return its first truthy result. Raise SandboxError after `timeout` seconds."""
    deadline = time.monotonic() + timeout
    while True:
        start_time = time.monotonic()
        if result := condition():
            return result
        if time.monotonic() > deadline:
            raise SandboxError(f"timed out after {timeout:g} s waiting for {description}")
        # Poll an expensive condition less often, so that it does not starve the process being waited for.
        time.sleep(min(max(0.05, 4 * (time.monotonic() - start_time)), 0.7))


class Watchdog:
    """Runs `command` if this process exits before `cancel`. Even SIGKILL triggers it, by closing the pipe it reads."""

    def __init__(self, *command: str) -> None:
        script = ["sh", "-c", 'read -r cancelled || "$@"', "watchdog", *command]
        self._process = subprocess.Popen(script, stdin=subprocess.PIPE, start_new_session=True)

    def cancel(self) -> None:
        if self._process.returncode is None:
            self._process.communicate(b"\n")


class ChildProcess:
    def __init__(self, command: Sequence[str | Path], log_path: Path, env: Mapping[str, str] | None = None) -> None:
        self.log_path = log_path
        with log_path.open("ab") as log_file:
            # Use a new session, so that Ctrl-C reaches only the parent, which stops its children in order.
            self.process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log_file, stderr=log_file, env=env, start_new_session=True
            )
        self._watchdog = Watchdog("kill", "-KILL", str(self.process.pid))

    def wait_until(self, condition: Callable[[], object], timeout: float = 90) -> None:
        """Wait until `condition` is truthy. If the child exits first, raise SandboxError with the end of its log."""

        def check_started() -> object:
            if self.process.poll() is not None:
                log_tail = "\n".join(self.log_path.read_text(errors="replace").splitlines()[-10:])
                raise SandboxError(f"{self.log_path.stem} exited with status {self.process.returncode}:\n{log_tail}")
            return condition()

        wait_for(f"{self.log_path.stem} to start", check_started, timeout)

    def terminate(self, timeout: float = 30) -> int:
        """Send SIGTERM and return the exit status. If `timeout` seconds pass first, kill the child and raise."""
        self.process.terminate()
        try:
            return self.process.wait(timeout)
        finally:
            self.kill()

    def kill(self) -> None:
        self.process.kill()
        self._watchdog.cancel()
        self.process.wait()
