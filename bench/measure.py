"""Load generation, CPU and memory measurement through /proc, and result tables."""

import json
import os
import re
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from webhook.sandbox.binaries import ensure_conda_environment

T = TypeVar("T")
BENCH_DIRECTORY = Path(__file__).parent
ROUNDS = 5


class LatencySample(NamedTuple):
    sent_at: float  # Seconds since the epoch.
    milliseconds: float


@cache
def compile_go_program(source: Path) -> Path:
    bin_directory = ensure_conda_environment("go", "go-nocgo >=1.22")
    program = bin_directory.parent / source.stem
    environment = {"GOCACHE": str(bin_directory.parent / "cache"), "GOTOOLCHAIN": "local", "CGO_ENABLED": "0"}
    subprocess.run([bin_directory / "go", "build", "-o", program, source], env=os.environ | environment, check=True)
    return program


@dataclass
class LoadTarget:
    """An endpoint, the request bodies to send to it, and the process whose resource usage is measured."""

    url: str
    ca_file: Path
    bodies: Sequence[bytes]
    # Every response must contain this text, so that a server that does no work fails the benchmark.
    expected_text: str = '"patch"'
    pid: int = 0
    token: str = ""
    sent_count: int = 0

    def send_requests(self, count: int, *, connections: int = 16, rate: int = 0) -> list[LatencySample]:
        """Send `count` requests at `rate` per second, or unthrottled if `rate` is 0, and return their latencies."""
        with tempfile.NamedTemporaryFile() as file:
            file.write(b"\n".join(self.bodies))
            file.flush()
            flags = {"url": self.url, "ca": self.ca_file, "bodies": file.name, "expect": self.expected_text}
            flags |= {
                "token": self.token,
                "first": self.sent_count,
                "count": count,
                "connections": connections,
                "rate": rate,
            }
            command = [
                compile_go_program(BENCH_DIRECTORY / "load.go"),
                *(f"-{name}={value}" for name, value in flags.items()),
            ]
            output = subprocess.run(command, stdout=subprocess.PIPE, check=True, timeout=900).stdout
        self.sent_count += count
        # Drop the first request on each connection, which includes the TLS handshake.
        return [LatencySample(sent_at / 1e6, latency / 1e3) for sent_at, latency in json.loads(output)[connections:]]

    def measure_cpu_cost(self, count: int, **load: int) -> float:
        """Return the server's CPU microseconds per request, for `send_requests` with `count` and `load`."""
        start_cpu_seconds = read_cpu_seconds(self.pid)
        self.send_requests(count, **load)
        return (read_cpu_seconds(self.pid) - start_cpu_seconds) / count * 1e6


def read_cpu_seconds(pid: int) -> float:
    """Return the user and system CPU time of all threads of process `pid`."""
    return sum(int(path.read_text().split()[0]) for path in Path(f"/proc/{pid}/task").glob("*/schedstat")) / 1e9


def read_resident_megabytes(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE") / 1e6


def read_peak_megabytes(pid: int) -> float:
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) * 1024 / 1e6


def run_interleaved(trials: Mapping[str, Callable[[], T]], rounds: int = ROUNDS) -> dict[str, list[T]]:
    """Return each trial's results over `rounds` rounds, after one discarded warm-up round.

    Trials run round-robin, so that transient system load affects all of them equally.
    """
    results: dict[str, list[T]] = {name: [] for name in trials}
    for _ in range(rounds + 1):
        for name, trial in trials.items():
            results[name].append(trial())
    return {name: values[1:] for name, values in results.items()}


def format_ratio(numerators: Sequence[float], denominators: Sequence[float]) -> str:
    """Format the median and the range of the per-round ratios, such as "2.00 (1.50 to 3.00)"."""
    ratios = [numerator / denominator for numerator, denominator in zip(numerators, denominators, strict=True)]
    return f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"


def compute_percentile(samples: Iterable[LatencySample], percent: int) -> float:
    return statistics.quantiles((sample.milliseconds for sample in samples), n=100)[percent - 1]


def print_table(title: str, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Print `title` and a Markdown table."""
    table = [header, *([str(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    table.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in table)
    print(f"\n{title}\n", *(f"| {line} |" for line in lines), sep="\n", flush=True)
