"""An API server for more pods than a sandbox can store. It synthesizes pods and workloads, and proxies the rest.

Run as `python -m bench.replay DIRECTORY PORT UPSTREAM_PORT SHAPE`, where DIRECTORY is the control plane's directory and
contains a stored pod in `sample.json`, and SHAPE is a `ClusterShape` as a JSON array.
"""

import asyncio
import copy
import json
import ssl
import sys
import time
from collections import defaultdict
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import NamedTuple

import aiohttp
from aiohttp import web

from bench import clusters, pods
from tests.support.placement import build_affinity, build_node_index, build_workload_on_nodes
from webhook.api.annotations import DELETION_COST_ANNOTATION, MANAGED_COST_ANNOTATION
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.placement.deletion_costs import compute_deletion_costs

_HOP_BY_HOP_HEADERS = ("Content-Length", "Transfer-Encoding", "Connection", "Host")
_ANTI_AFFINITY_STRIDE = 7


class ClusterShape(NamedTuple):
    pod_count: int
    replica_count: int
    node_count: int
    namespace_count: int
    # If set, every third workload is in one zone, and every seventh has a required hostname anti-affinity.
    has_skew: bool = False

    @property
    def workload_count(self) -> int:
        return self.pod_count // self.replica_count


class ObjectRenderer:
    """Renders the pods, ReplicaSets and Deployments of a cluster as JSON."""

    def __init__(self, sample_pod: dict, shape: ClusterShape) -> None:
        self.shape = shape
        self.resource_versions = count(10**9)
        # The number of replacements, by (workload index, replica index).
        self.generations: dict[tuple[int, int], int] = defaultdict(int)
        anti_affinity = build_affinity("podAntiAffinity", HOSTNAME_LABEL, **{"app.kubernetes.io/name": "APP"})
        self._pod_template = _build_pod_template(sample_pod, {})
        self._anti_affinity_template = _build_pod_template(sample_pod, anti_affinity)
        self._costs_by_stride = {stride: _compute_costs(shape.replica_count, stride) for stride in (1, 3)}

    def format_namespace(self, workload_index: int) -> str:
        return f"{pods.NAMESPACE}-{workload_index % self.shape.namespace_count}".removesuffix("-0")

    def render_pod(
        self, workload_index: int, replica_index: int, *, cost: int | None = 0, bound=True, ready=True, deleting=False
    ) -> str:
        """Return a pod as JSON. A `cost` of 0 selects the correct deletion cost, and None omits the annotations."""
        # Nodes whose indexes differ by 3 are in the same zone.
        node_stride = 3 if self.shape.has_skew and workload_index % 3 == 0 else 1
        has_anti_affinity = self.shape.has_skew and workload_index % _ANTI_AFFINITY_STRIDE == 0
        cost = self._costs_by_stride[node_stride][replica_index] if cost == 0 else cost
        annotations = (
            dict.fromkeys((DELETION_COST_ANNOTATION, MANAGED_COST_ANNOTATION), str(cost))
            if cost
            else {"example.com/new": ""}
        )
        node_index = (workload_index * 3 * 11 + node_stride * replica_index) % (self.shape.node_count // 3 * 3)
        return (self._anti_affinity_template if has_anti_affinity else self._pod_template) % {
            "app": f"service-{workload_index}",
            "suffix": f"{replica_index}x{self.generations.get((workload_index, replica_index), 0)}",
            "namespace": self.format_namespace(workload_index),
            "version": next(self.resource_versions),
            "node": clusters.format_node_name(node_index) if bound else "",
            "zone": clusters.format_zone_name(node_index),
            "ready": str(ready),
            "annotations": json.dumps(annotations)[1:-1],
            "deleted": '"2027-01-01T00:00:00Z"' if deleting else "null",
        }

    def render_workload(self, plural: str, workload_index: int) -> str:
        app = f"service-{workload_index}"
        labels = {"app": app, "pod-template-hash": "5d8f7c9b6"}
        metadata = {
            "name": app,
            "namespace": self.format_namespace(workload_index),
            "uid": f"{workload_index:036}",
            "resourceVersion": "1",
        }
        if plural == "replicasets":
            owner = {"apiVersion": "apps/v1", "kind": "Deployment", "name": app, "controller": True}
            metadata |= {"name": f"{app}-5d8f7c9b6", "labels": labels, "ownerReferences": [owner]}
        spec = {"replicas": self.shape.replica_count, "selector": {"matchLabels": labels}}
        return json.dumps({"metadata": metadata, "spec": spec})

    def render_page(self, plural: str, query: Mapping[str, str]) -> str:
        total = self.shape.workload_count * (self.shape.replica_count if plural == "pods" else 1)
        if "labelSelector" in query:  # No synthesized object matches any label selector that Podwright sends.
            total = 0
        start = int(query.get("continue", 0))
        end = min(start + int(query["limit"]), total)
        items = (
            self.render_pod(*divmod(index, self.shape.replica_count))
            if plural == "pods"
            else self.render_workload(plural, index)
            for index in range(start, end)
        )
        metadata = json.dumps({"resourceVersion": "1", "continue": str(end) if end < total else ""})
        return f'{{"metadata":{metadata},"items":[{",".join(items)}]}}'


class ReplayServer:
    def __init__(self, directory: Path, upstream_port: int, shape: ClusterShape) -> None:
        self.upstream_port = upstream_port
        self.ssl_context = ssl.create_default_context(cafile=directory / "ca.crt")
        self.renderer = ObjectRenderer(json.loads((directory / "sample.json").read_text()), shape)
        self.watches: dict[str, set[asyncio.Queue]] = defaultdict(set)
        self.patch_count = 0

    async def handle_list(self, request: web.Request) -> web.StreamResponse:
        plural = request.match_info["plural"]
        if request.query.get("watch"):
            return await self.handle_watch(request, plural)
        return web.Response(text=self.renderer.render_page(plural, request.query))

    async def handle_watch(self, request: web.Request, plural: str) -> web.StreamResponse:
        response, events = web.StreamResponse(), asyncio.Queue()
        await response.prepare(request)
        if "labelSelector" not in request.query:
            self.watches[plural].add(events)
        try:
            async with asyncio.timeout(int(request.query["timeoutSeconds"])):
                while True:
                    await response.write(await events.get())
        except (TimeoutError, ConnectionError):
            return response
        finally:
            self.watches[plural].discard(events)

    def send_pod_event(self, event_type: str, body: str) -> None:
        for events in self.watches["pods"]:
            events.put_nowait(f'{{"type":"{event_type}","object":{body}}}\n'.encode())

    async def handle_patch(self, request: web.Request) -> web.Response:
        _, workload_index, _, suffix = request.match_info["name"].split("-")
        cost = int((await request.json())[-1]["value"])
        self.patch_count += 1
        self.send_pod_event(
            "MODIFIED", body := self.renderer.render_pod(int(workload_index), int(suffix.partition("x")[0]), cost=cost)
        )
        return web.Response(text=body)

    async def handle_churn(self, request: web.Request) -> web.Response:
        """Replace pods for `seconds` at `rate` events per second: five events per pod, and a sixth for its patch."""
        rate, seconds, start_patch_count = int(request.query["rate"]), int(request.query["seconds"]), self.patch_count
        start_time, replaced_count = time.monotonic(), rate * seconds // 6
        renderer, shape = self.renderer, self.renderer.shape
        for index in range(replaced_count):
            pod_key = index * 7919 % shape.workload_count, index % shape.replica_count
            self.send_pod_event("MODIFIED", renderer.render_pod(*pod_key, deleting=True))
            self.send_pod_event("DELETED", renderer.render_pod(*pod_key, deleting=True))
            renderer.generations[pod_key] += 1
            self.send_pod_event("ADDED", renderer.render_pod(*pod_key, cost=None, bound=False, ready=False))
            await asyncio.sleep(3 / rate)
            self.send_pod_event("MODIFIED", renderer.render_pod(*pod_key, cost=None, ready=False))
            self.send_pod_event("MODIFIED", renderer.render_pod(*pod_key, cost=None))
            await asyncio.sleep(start_time + (index + 1) * 6 / rate - time.monotonic())
        for _ in range(100):  # The last patches follow their pods after the controller's debounce delay.
            if self.patch_count - start_patch_count < replaced_count:
                await asyncio.sleep(0.05)
        return web.json_response({"replaced": replaced_count, "patches": self.patch_count - start_patch_count})

    async def handle_expire(self, _: web.Request) -> web.Response:
        self.send_pod_event("ERROR", '{"code":410,"message":"too old resource version"}')
        return web.json_response({})

    async def forward_request(self, request: web.Request) -> web.StreamResponse:
        headers = {name: value for name, value in request.headers.items() if name not in _HOP_BY_HOP_HEADERS}
        url = f"https://127.0.0.1:{self.upstream_port}{request.path_qs}"
        async with self.session.request(
            request.method, url, headers=headers, data=await request.read(), ssl=self.ssl_context
        ) as upstream_response:
            response = web.StreamResponse(status=upstream_response.status)
            await response.prepare(request)
            async for chunk in upstream_response.content.iter_any():
                await response.write(chunk)
        return response

    async def build_application(self) -> web.Application:
        self.session = aiohttp.ClientSession()
        application = web.Application()
        application.add_routes(
            [
                web.get("/api/v1/{plural:pods}", self.handle_list),
                web.get("/apis/apps/v1/{plural:deployments|replicasets}", self.handle_list),
                web.patch("/api/v1/namespaces/{namespace}/pods/{name}", self.handle_patch),
                web.post("/replay/churn", self.handle_churn),
                web.post("/replay/expire", self.handle_expire),
                web.route("*", "/{path:.*}", self.forward_request),
            ]
        )
        return application


def _compute_costs(replica_count: int, node_stride: int) -> list[int]:
    """Return the deletion cost of each replica of a workload on every `node_stride`-th node."""
    node_names = [f"{'abc'[index * node_stride % 3]}0{index}" for index in range(replica_count)]
    workload = build_workload_on_nodes(*node_names)
    costs = compute_deletion_costs(workload, [ZONE_LABEL], build_node_index(*node_names))
    return [costs[pod.name] for pod in workload.pods]


def _build_pod_template(sample_pod: dict, spec_fields: dict) -> str:
    """Convert a stored pod, whose application name is `APP`, to a %-format string."""
    pod = copy.deepcopy(sample_pod)
    metadata = pod["metadata"]
    # From Kubernetes 1.35, the API server adds these labels when it binds a pod.
    metadata["labels"] |= {ZONE_LABEL: "%(zone)s", "topology.kubernetes.io/region": "eu-west-1"}
    metadata |= {"name": "APP-5d8f7c9b6-%(suffix)s", "namespace": "%(namespace)s", "resourceVersion": "%(version)d"}
    metadata["ownerReferences"][0]["name"] = "APP-5d8f7c9b6"
    metadata["deletionTimestamp"], metadata["annotations"]["ANNOTATIONS"] = "DELETED", ""
    pod["spec"] |= spec_fields | {"nodeName": "%(node)s"}
    pod["status"]["conditions"] = [{"type": "Ready", "status": "%(ready)s"}, *pod["status"]["conditions"]]
    template = json.dumps(pod, separators=(",", ":")).replace("APP", "%(app)s")
    return template.replace('"DELETED"', "%(deleted)s").replace('"ANNOTATIONS":""', "%(annotations)s")


if __name__ == "__main__":
    directory, port, upstream_port = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
    context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    context.load_cert_chain(directory / "tls.crt", directory / "tls.key")
    web.run_app(
        ReplayServer(directory, upstream_port, ClusterShape(*json.loads(sys.argv[4]))).build_application(),
        host="127.0.0.1",
        port=port,
        ssl_context=context,
        access_log=None,
    )
