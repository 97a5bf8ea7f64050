"""Checks RBAC permissions with SubjectAccessReviews."""

from collections.abc import Iterable

import msgspec

from webhook.api.meta import Manifest
from webhook.cluster.client import ApiClient


async def find_missing_permissions(
    client: ApiClient, rules: Iterable[tuple[Manifest, str]], subject: Manifest | None = None
) -> list[str]:
    """Return one description, such as "list, watch pods", for each rule with verbs that are not allowed.

    `rules` pairs a PolicyRule for one resource with its namespace, which is empty for the whole cluster.
    `subject` holds the `user` and `groups` to check; the default is the client's own user.
    """
    missing_permissions = []
    for rule, namespace in rules:
        [group], [resource_path], [name] = rule["apiGroups"], rule["resources"], rule.get("resourceNames", [""])
        resource, _, subresource = resource_path.partition("/")
        attributes = {
            "group": group,
            "resource": resource,
            "subresource": subresource,
            "name": name,
            "namespace": namespace,
        }
        denied_verbs = [
            verb for verb in rule["verbs"] if not await _is_allowed(client, attributes | {"verb": verb}, subject)
        ]
        if denied_verbs:
            description = f"{', '.join(denied_verbs)} {resource_path} {name}".strip()
            missing_permissions.append(f"{description} in {namespace}" if namespace else description)
    return missing_permissions


async def _is_allowed(client: ApiClient, resource_attributes: Manifest, subject: Manifest | None) -> bool:
    kind = "SubjectAccessReview" if subject else "SelfSubjectAccessReview"
    review = {"kind": kind, "spec": {"resourceAttributes": resource_attributes, **(subject or {})}}
    response = await client.request("POST", f"/apis/authorization.k8s.io/v1/{kind.lower()}s", body=review)
    return bool(msgspec.json.decode(response)["status"]["allowed"])
