"""Workloads with the scheduling fields that widely used charts declare."""

from tests.support.budgets import build_budget
from tests.support.moves import build_deployment
from tests.support.placement import build_affinity, build_hard_constraint
from tests.support.scenarios.zone_outage import build_zonal_volume
from tests.support.upkeep import SMALL_CONTAINER
from webhook.api.selectors import HOSTNAME_LABEL, ZONE_LABEL
from webhook.sandbox import builders
from webhook.sandbox.fake_kubelet import READY_AFTER_ANNOTATION

# With a start delay, a pod that is deleted before its replacement is ready causes a measurable drop.
START_DELAY = {READY_AFTER_ANNOTATION: "0.3"}
NO_SURGE = {"strategy": {"rollingUpdate": {"maxSurge": 0, "maxUnavailable": 1}}}
RECREATE = {"strategy": {"type": "Recreate"}}


def build_preferred_anti_affinity(app):
    term = {"topologyKey": HOSTNAME_LABEL, "labelSelector": {"matchLabels": {"app": app}}}
    preferred_terms = [{"weight": 100, "podAffinityTerm": term}]
    return {"affinity": {"podAntiAffinity": {"preferredDuringSchedulingIgnoredDuringExecution": preferred_terms}}}


def build_required_anti_affinity(app, topology_key=HOSTNAME_LABEL):
    return build_affinity("podAntiAffinity", topology_key, app=app)


def build_soft_constraint(app, topology_key=ZONE_LABEL):
    return build_hard_constraint(topology_key, {"app": app}, whenUnsatisfiable="ScheduleAnyway")


def build_chart_deployment(name, namespace, *field_builders, annotations=None, **fields):
    """Build a Deployment. Each of `field_builders` takes its name, and returns fields of its pod spec."""
    for build_fields in field_builders:
        fields |= build_fields(name)
    return build_deployment(name, namespace, START_DELAY | (annotations or {}), **fields)


def build_stateful_set(name, namespace, *field_builders, replicas=3):
    fields = {key: value for build_fields in field_builders for key, value in build_fields(name).items()}
    stateful_set = builders.build_workload("StatefulSet", name, namespace, SMALL_CONTAINER, replicas=replicas, **fields)
    stateful_set["spec"]["template"]["metadata"]["annotations"] = START_DELAY
    return stateful_set


def build_stateful_set_with_volumes(name, namespace, member_zones):
    """Return a StatefulSet, after a bound volume for each member. `member_zones` lists the zones that each allows."""
    manifests = []
    for ordinal, zones in enumerate(member_zones):
        volume, claim = build_zonal_volume(f"data-{name}-{ordinal}", namespace, "")
        [term] = volume["spec"]["nodeAffinity"]["required"]["nodeSelectorTerms"]
        term["matchExpressions"][0]["values"] = list(zones)
        manifests += [volume, claim]
    stateful_set = build_stateful_set(name, namespace, replicas=len(member_zones))
    claim_spec = {key: value for key, value in claim["spec"].items() if key != "volumeName"}
    stateful_set["spec"]["volumeClaimTemplates"] = [{"metadata": {"name": "data"}, "spec": claim_spec}]
    return [*manifests, stateful_set]


def get_replica_counts(manifests):
    """Return the desired replica count of each workload among `manifests`, by name."""
    return {item["metadata"]["name"]: item["spec"]["replicas"] for item in manifests if "replicas" in item["spec"]}


def build_budgets(manifests, namespace, **specs_by_app):
    """Return a PodDisruptionBudget for each workload: `maxUnavailable: 1`, unless `specs_by_app` has its spec."""
    return [
        build_budget(app, namespace, **specs_by_app.get(app, {"maxUnavailable": 1}))
        for app in get_replica_counts(manifests)
    ]
