"""The Kubernetes versions that Podwright knows, and the feature gates that its behaviour depends on.

The API server reveals its gates only to privileged clients. Where discovery shows a gate's effect, as with PodGroups
and DeviceClasses, the snapshot records that. Every other gate is assumed to have the default of the effective version.
"""

import re
from typing import NamedTuple

from webhook.api.meta import Manifest

OLDEST_MINOR_VERSION, NEWEST_MINOR_VERSION = 30, 37


class FeatureGate(NamedTuple):
    name: str
    # The first minor version in which the gate is enabled by default.
    enabled_since: int

    def is_enabled(self, minor_version: int) -> bool:
        return minor_version >= self.enabled_since


# `spec.resources` is stored.
POD_LEVEL_RESOURCES = FeatureGate("PodLevelResources", 34)
# A DeviceClass can provide an extended resource, which nodes then do not list as allocatable.
DRA_EXTENDED_RESOURCE = FeatureGate("DRAExtendedResource", 36)
# Pod-level resources, including limits, are defaulted after mutating admission instead of before.
LATE_POD_LEVEL_DEFAULTING = FeatureGate("PodLevelResourcesFixDefaulting", 37)
# An empty `spec.resources` no longer makes a pod BestEffort.
POD_LEVEL_QOS_FIX = FeatureGate("PodLevelResourcesFixKubeletQOSClass", 37)


def parse_effective_minor_version(version_info: Manifest) -> int:
    """Return the minor version that the server behaves as, given its `/version`. Without one, return the newest."""
    minor = version_info.get("emulationMinor") or version_info.get("minor", "")
    minor_match = re.match("[0-9]+", minor)  # Managed clusters report it as `34+`.
    return int(minor_match[0]) if minor_match else NEWEST_MINOR_VERSION
