"""A web server Deployment behind a Service, and a client that sends it steady requests."""

import http.client
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field

from tests.e2e.cluster import TIMEOUT_SECONDS, build_busybox_container, build_deployment
from tests.support.wait import wait_until
from webhook.sandbox import builders

_REQUEST_INTERVAL_SECONDS = 0.02
_MAX_REQUEST_COUNT = 30_000
# A server keeps serving for this long after its deletion, so that kube-proxy can remove the endpoint first.
_SHUTDOWN_DELAY_SECONDS = 5
# Longer than the shutdown delay, so a pod that is deleted before its replacement is ready causes lost requests.
_STARTUP_DELAY_SECONDS = 7


def fetch_page(address, port):
    """Return the body of `/`, on a new connection. Raise OSError or HTTPException if the request fails."""
    connection = http.client.HTTPConnection(address, port, timeout=10)
    try:
        connection.request("GET", "/")
        response = connection.getresponse()
        if response.status != 200:
            raise http.client.HTTPException(f"status {response.status}")
        return response.read().decode().strip()
    finally:
        connection.close()


def find_page(address, port):
    """Return the body of `/`, or None if the request fails."""
    try:
        return fetch_page(address, port)
    except (OSError, http.client.HTTPException):
        return None


def build_web_container(startup_delay_seconds=0, **fields):
    """Return a container that responds with its pod's name on port 8080, and exits on SIGTERM."""
    script = f"sleep {startup_delay_seconds}; hostname > /index.html; httpd -p 8080 -h /; sleep 3600 & wait"
    return build_busybox_container("sh", "-c", f"trap exit TERM; {script}", **fields)


def create_web_service(cluster, name, namespace, replicas):
    """Create a Deployment and its Service. Return the Service's address and port on the control plane node."""
    container = build_web_container(
        _STARTUP_DELAY_SECONDS,
        readinessProbe={"httpGet": {"port": 8080}, "periodSeconds": 1, "timeoutSeconds": 5},
        lifecycle={"preStop": {"sleep": {"seconds": _SHUTDOWN_DELAY_SECONDS}}},
    )
    cluster.create(build_deployment(name, namespace, container, replicas=replicas, terminationGracePeriodSeconds=30))
    spec = {"type": "NodePort", "selector": {"app": name}, "ports": [{"port": 8080}]}
    service = cluster.create(builders.build_manifest("Service", name, namespace, spec=spec))
    return cluster.fetch_node_ip(cluster.description.control_plane_node), service["spec"]["ports"][0]["nodePort"]


@dataclass
class RequestLog:
    # The name of the pod that served each successful request.
    pod_names: list[str] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)

    def wait_for_responses(self, count=50):
        target_count = len(self.pod_names) + count
        wait_until(lambda: len(self.pod_names) >= target_count, TIMEOUT_SECONDS)


@contextmanager
def send_requests(address, port):
    """Send requests without retries from before the block until after it, and yield their `RequestLog`."""
    log, stop_event = RequestLog(), threading.Event()

    def run_request_loop():
        for _ in range(_MAX_REQUEST_COUNT):
            if stop_event.wait(_REQUEST_INTERVAL_SECONDS):
                return
            try:
                log.pod_names.append(fetch_page(address, port))
            except (OSError, http.client.HTTPException) as error:
                log.errors.append(repr(error))

    wait_until(lambda: find_page(address, port), TIMEOUT_SECONDS)
    thread = threading.Thread(target=run_request_loop)
    thread.start()
    try:
        log.wait_for_responses()
        yield log
        log.wait_for_responses()
    finally:
        stop_event.set()
        thread.join()
        print(f"{len(log.pod_names)} requests were served, and {len(log.errors)} were lost")
