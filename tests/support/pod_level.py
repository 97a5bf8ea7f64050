"""A pod whose admission depends on when the API server defaults pod-level resources."""

from webhook.sandbox import builders


def build_version_dependent_case(namespace):
    """Return a LimitRange and a pod. The pod's limit is 2 CPUs from 1.37, and before that below the minimum."""
    container = builders.build_container(limits={"cpu": "500m"})
    return [
        builders.build_limit_range("team", namespace, {"type": "Pod", "min": {"cpu": "1"}}),
        builders.build_pod("pod", namespace, container, resources={"requests": {"cpu": "2"}}),
    ]
