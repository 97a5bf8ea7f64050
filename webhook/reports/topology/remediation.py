"""Selects the one remediation that removes a workload's risk.

The checks run from the outermost restriction inwards, since fixing an inner one first would have no effect: the domains
that the pods may use, unready replicas, volumes, nodes in the other domains, and last the way to move the pods.
"""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, replace
from enum import StrEnum
from functools import cached_property
from typing import NamedTuple

from webhook.api.annotations import QUORUM_ANNOTATION
from webhook.formatting import format_count, format_domains, format_list, shorten_topology_key
from webhook.placement.capacity import NodeCapacity
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import can_surge
from webhook.placement.records import PodRecord
from webhook.placement.resource_index import NodeSet
from webhook.placement.risk import UNLABELLED_DOMAIN, Risk, can_lose_domain, get_domain_nodes, get_node_domain
from webhook.placement.skew import get_volume_feasible_nodes
from webhook.policy.resolver import NamespacePolicy
from webhook.reports.topology.coverage import PredictedSpread
from webhook.reports.topology.rebalance_plan import build_rebalance_plan, list_missing_settings


class RemediationAction(StrEnum):
    """The values are public, as `risk.action` in the JSON output."""

    WAIT_FOR_MOVE = "waitForMove"
    RESTART = "restart"
    ENABLE_EVICT_FIRST = "enableEvictFirst"
    RECREATE_VOLUME = "recreateVolume"
    WIDEN_SELECTOR = "widenSelector"
    ADD_NODES = "addNodes"
    ADD_CONSTRAINT = "addConstraint"
    SCALE_UP = "scaleUp"
    RESTORE_REPLICAS = "restoreReplicas"


class Remediation(NamedTuple):
    action: RemediationAction
    description: str


@dataclass
class RemediationSelector:
    risk: Risk
    # With its volumes, and with the topology key of `risk`.
    feasibility: Feasibility
    policy: NamespacePolicy
    # None if unknown. Every node that is large enough is then assumed to have free capacity.
    capacity: NodeCapacity | None
    spread: PredictedSpread
    # False if only --level names the topology key, so that upkeep ignores it.
    is_measured_by_server: bool

    def select_remediation(self) -> Remediation:
        return (
            self._check_replica_count()
            or self._check_usable_domains()
            or self._check_readiness()
            or self._check_shared_volumes()
            or self._check_destinations()
            or self._check_member_volumes()
            or self._check_max_skew()
            or self._select_move_method()
        )

    @property
    def _key(self) -> str:
        return self.risk.topology_key

    @property
    def _key_name(self) -> str:
        return shorten_topology_key(self._key)

    @property
    def _max_per_domain(self) -> int:
        """The number of replicas that the workload can lose, and so the most that one domain may hold."""
        return self.risk.replica_count - self.risk.required_count

    @cached_property
    def _pods_by_domain(self) -> dict[str, list[PodRecord]]:
        pods_by_domain: dict[str, list[PodRecord]] = {}
        for pod in (pod for pod in self.feasibility.workload.pods if pod.node):
            pods_by_domain.setdefault(get_node_domain(self._key, pod.node, self.feasibility.nodes), []).append(pod)
        return pods_by_domain

    @cached_property
    def _surplus_pods(self) -> list[PodRecord]:
        """The pods that must leave their domain: those that no volume binds first, and then the highest ordinals."""
        surplus_pods: list[PodRecord] = []
        for domain, pods in sorted(self._pods_by_domain.items()):
            if can_lose_domain(self._key, domain):
                ranked_pods = sorted(pods, key=lambda pod: (not self._is_volume_bound(pod), len(pod.name), pod.name))
                surplus_pods += ranked_pods[self._max_per_domain :]
        return surplus_pods

    def _is_volume_bound(self, pod: PodRecord) -> bool:
        nodes = self.feasibility.nodes
        own_nodes = get_domain_nodes(self._key, get_node_domain(self._key, pod.node, nodes), nodes)
        return not get_volume_feasible_nodes([pod], self.feasibility.volumes, nodes) & ~own_nodes

    def _list_domains(self, nodes: NodeSet) -> list[str]:
        index = self.feasibility.nodes
        domains = sorted(domain for (domain,) in index.get_domains((self._key,), nodes))
        return domains + [UNLABELLED_DOMAIN] * bool(nodes & get_domain_nodes(self._key, UNLABELLED_DOMAIN, index))

    def _count_missing_domains(self, nodes: NodeSet) -> int:
        """Return how many domains a safe placement needs beyond those of `nodes`."""
        domains = self._list_domains(nodes)
        if not all(can_lose_domain(self._key, domain) for domain in domains):
            return 0
        # Constraints never choose an unlabelled node, so those count only if the pods already run there.
        usable_count = sum(domain != UNLABELLED_DOMAIN or domain in self._pods_by_domain for domain in domains)
        return max(0, -(-self.risk.replica_count // self._max_per_domain) - usable_count)

    def _check_replica_count(self) -> Remediation | None:
        """A majority of two is both replicas. Four replicas tolerate one loss like three, but need four domains."""
        count, nodes = self.risk.replica_count, self.feasibility.nodes
        if not self._max_per_domain or (
            count == 4 and self._count_missing_domains(nodes.all_nodes) == 1 and nodes.count_domains(self._key) == 3
        ):
            return Remediation(
                RemediationAction.SCALE_UP,
                f"scale it to {count + 1} replicas, or if it needs no majority, "
                f'annotate its pods {QUORUM_ANNOTATION}: "false"',
            )
        return None

    def _check_usable_domains(self) -> Remediation | None:
        if self.risk.domain == UNLABELLED_DOMAIN:
            return Remediation(RemediationAction.ADD_NODES, f"give its nodes the label {self._key}")
        for action, template, nodes in self._iter_domain_restrictions():
            if missing_count := self._count_missing_domains(nodes):
                domains = self._list_domains(nodes)
                description = template.format(
                    more=f"another {self._key_name}"
                    if missing_count == 1
                    else f"{missing_count} more {self._key_name}s",
                    only=f"only {format_domains(self._key, domains)}" if domains else "no schedulable node",
                )
                return Remediation(
                    action,
                    description + self._describe_next_step(is_restarted=action is not RemediationAction.ADD_NODES),
                )
        return None

    def _iter_domain_restrictions(self) -> Iterator[tuple[RemediationAction, str, NodeSet]]:
        """Yield ever smaller sets of nodes, each with the remediation that applies if it has too few domains."""
        feasibility = self.feasibility
        nodes = feasibility.nodes.schedulable & ~feasibility.evacuating_nodes
        yield RemediationAction.ADD_NODES, "add nodes in {more}, as the cluster offers {only}", nodes
        nodes &= feasibility.selected_nodes
        yield (
            RemediationAction.WIDEN_SELECTOR,
            "widen its node selector, node affinity or tolerations to {more}, as they allow {only}",
            nodes,
        )
        nodes &= feasibility.large_enough_nodes
        yield (
            RemediationAction.ADD_NODES,
            "add nodes that fit its resource requests in {more}, as those allow {only}",
            nodes,
        )
        nodes &= replace(feasibility, volumes={}).usable_nodes
        yield RemediationAction.WIDEN_SELECTOR, "widen its required pod affinity to {more}, as it allows {only}", nodes

    def _check_readiness(self) -> Remediation | None:
        if self._surplus_pods:
            return None
        unready_count = self.risk.replica_count - len(self.feasibility.serving_pods)
        return Remediation(
            RemediationAction.RESTORE_REPLICAS,
            f"restore its {format_count(unready_count, 'unready or missing replica')}",
        )

    def _check_shared_volumes(self) -> Remediation | None:
        user_counts = Counter(claim for pod in self.feasibility.workload.pods for claim in pod.volume_claims)
        claims = {claim for claim in self._list_binding_claims() if user_counts[claim] > 1}
        if not claims:
            return None
        return Remediation(
            RemediationAction.RECREATE_VOLUME,
            f"recreate PersistentVolumeClaim {format_list(sorted(claims))}, which its pods share, "
            f"on storage that every {self._key_name} can attach",
        )

    def _check_destinations(self) -> Remediation | None:
        """Check that a domain below its maximum has a node for one of the surplus pods."""
        feasibility, pod = replace(self.feasibility, volumes={}), self._surplus_pods[0]
        nodes = feasibility.usable_nodes & ~sum(
            get_domain_nodes(self._key, domain, feasibility.nodes)
            for domain, pods in self._pods_by_domain.items()
            if len(pods) >= self._max_per_domain and can_lose_domain(self._key, domain)
        )
        location = format_domains(self._key, self._list_domains(nodes))
        restrictions = [
            (item.get_destinations(pod.node, surge=False), f"satisfies {item}") for item in feasibility.filters
        ]
        restrictions.append((feasibility.get_destinations(pod, surge=False), "can hold another of its pods"))
        if self.capacity:
            fitting_nodes = self.capacity.get_nodes_fitting(feasibility.representative, nodes)
            restrictions.append((fitting_nodes, "has free capacity for another of its pods"))
        for allowed_nodes, predicate in restrictions:
            if not (nodes := nodes & allowed_nodes):
                description = f"add a node in {location}, as none there {predicate}"
                return Remediation(
                    RemediationAction.ADD_NODES, description + self._describe_next_step(is_restarted=False)
                )
        return None

    def _check_member_volumes(self) -> Remediation | None:
        description = self._describe_volume_recreation()
        return Remediation(RemediationAction.RECREATE_VOLUME, description) if description else None

    def _check_max_skew(self) -> Remediation | None:
        """Check that a placement without skew is safe, since a restart or a move achieves no more than that."""
        max_skew = self.feasibility.max_skews[self._key]
        is_uneven = any(
            counts.is_uneven
            for counts in self.feasibility.distribution.domain_counts
            if counts.topology_key == self._key
        )
        if max_skew > 1 and (self.risk.required_count > 1 or not is_uneven):
            description = f"lower its maxSkew for {self._key} from {max_skew} to 1, and then restart it"
            return Remediation(RemediationAction.ADD_CONSTRAINT, description)
        # Spot is one of two domains, so even an even placement leaves half of the replicas there.
        if self.risk.required_count > 1 and not all(
            can_lose_domain(self._key, domain) for domain in self._list_domains(self.feasibility.nodes.all_nodes)
        ):
            description = f"give it a required node affinity that excludes {self._key}={self.risk.domain}"
            return Remediation(RemediationAction.ADD_CONSTRAINT, description)
        return None

    def _select_move_method(self) -> Remediation:
        feasibility = self.feasibility
        if self.is_measured_by_server and feasibility.is_skewed and not list_missing_settings(self.policy):
            if self._can_move(feasibility):
                return Remediation(RemediationAction.WAIT_FOR_MOVE, "upkeep will move its pods after upkeep.moveAfter")
            if self._can_move(replace(feasibility, settings=feasibility.settings._replace(evict_first=True))):
                setting = self.policy.get_config_path("upkeep.evictFirst")
                return Remediation(
                    RemediationAction.ENABLE_EVICT_FIRST, f"set {setting}: true, so that upkeep can move its pods"
                )
        if self._key in self.spread.topology_keys:
            return Remediation(RemediationAction.RESTART, self._describe_restart())
        if not self.is_measured_by_server:
            step = f"add {self._key} to {self.policy.get_config_path('spread.levels')}"
        elif self.spread.skip_reason:
            step = str(self.spread.skip_reason)
        elif self.policy.observe:
            step = "set mode: enforce"
        else:
            step = f"give its pods a topology spread constraint for {self._key}"
        return Remediation(RemediationAction.ADD_CONSTRAINT, f"{step}, and then {self._describe_restart()}")

    def _can_move(self, feasibility: Feasibility) -> bool:
        return bool(build_rebalance_plan(feasibility, self.policy, self.capacity).moves)

    def _describe_next_step(self, *, is_restarted: bool) -> str:
        """Return the step that follows a wider choice of nodes. A change to the pod template is itself a restart."""
        step = self._describe_volume_recreation() or ("" if is_restarted else self._describe_restart())
        return f"; then {step}" if step and self._surplus_pods else ""

    def _describe_restart(self) -> str:
        """Return a rollout only if it can surge: `Recreate` would stop all pods, and `OnDelete` would replace none."""
        workload = self.feasibility.workload
        if can_surge(self.feasibility) and workload.record and not workload.record.paused:
            return f"restart it with kubectl -n {workload.ref.namespace} rollout restart deployment/{workload.ref.name}"
        names = [pod.name for pod in self._surplus_pods]
        return f"restart it by deleting pod {format_list(names)}" + ", one at a time" * (len(names) > 1)

    def _list_binding_claims(self) -> list[str]:
        volumes = self.feasibility.volumes
        bound_pods = filter(self._is_volume_bound, self._surplus_pods)
        return [claim for pod in bound_pods for claim in pod.volume_claims if volumes.get(claim)]

    def _describe_volume_recreation(self) -> str:
        """Return the instruction for the surplus pods that a volume binds, or "" if there is none."""
        if not (names := [pod.name for pod in self._surplus_pods if self._is_volume_bound(pod)]):
            return ""
        claims = format_list(dict.fromkeys(self._list_binding_claims()))
        return (
            f"recreate the volume of {format_list(names)} in another {self._key_name}: if the other members can "
            f"restore its data, delete PersistentVolumeClaim {claims} and the pod"
            + ", one member at a time"
            * (len(names) > 1)
        )
