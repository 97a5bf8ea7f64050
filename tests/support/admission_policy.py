"""Waits for the ValidatingAdmissionPolicy, which the API server enforces up to a second after storing it."""

from uuid import uuid4

from tests.support.admission import build_snapshot
from webhook.api.kinds import build_type_meta
from webhook.install.admission_policy import (
    ADMISSION_POLICY_KINDS,
    ADMISSION_POLICY_NAME,
    build_admission_policy_objects,
)
from webhook.install.webhook_configurations import build_resource_rules
from webhook.sandbox import builders
from webhook.sandbox.processes import wait_for


def wait_until_stored(api, resolver):
    """Wait until Podwright has stored the admission policy for `resolver`, or has deleted it if none is needed."""

    def is_stored():
        type_meta = build_type_meta("PriorityClass")
        snapshot = build_snapshot(*(manifest | type_meta for manifest in api.list_objects("PriorityClass")))
        expected = build_admission_policy_objects(resolver, snapshot.priority_classes)
        actual = [manifest for kind in ADMISSION_POLICY_KINDS if (manifest := api.get(kind, ADMISSION_POLICY_NAME))]
        return list(map(_get_expressions, actual)) == list(map(_get_expressions, expected))

    wait_for("the ValidatingAdmissionPolicy to match the config", is_stored)


def wait_until_enforced(api):
    """Wait until the API server enforces the stored admission policy, or stops enforcing a deleted one.

    The API server loads policies and bindings in write order, so it is enough to wait for a newer marker policy.
    """
    name = f"marker-{uuid4()}"
    policy = {
        "matchConstraints": {
            "resourceRules": build_resource_rules(["CREATE"], "ConfigMap"),
            "objectSelector": {"matchLabels": {name: ""}},
        },
        "validations": [{"expression": "false"}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    for kind, spec in zip(ADMISSION_POLICY_KINDS, (policy, binding), strict=True):
        api.create(builders.build_manifest(kind, name, spec=spec))
    probe = builders.build_manifest("ConfigMap", "probe", "default", {name: ""})
    wait_for("the API server to load its policies", lambda: name in api.try_create(probe, dry_run=True).message)
    for kind in ADMISSION_POLICY_KINDS:
        api.delete(kind, name)


def _get_expressions(manifest):
    return [manifest["spec"].get(key) for key in ("matchConditions", "variables", "validations")]
