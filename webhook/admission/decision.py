"""The result of admission: a `Decision`, its findings and changes, and which findings deny the request."""

from enum import Enum, auto
from typing import Any, Literal

from msgspec import Struct

from webhook.api.meta import ObjectRef
from webhook.placement.host_ports import HostPortReservation
from webhook.policy.resolver import NamespacePolicy, PolicyResolver


class DeniedBy(Enum):
    """The component that denies an object because of a finding."""

    NONE = auto()  # The finding is a warning.
    API = auto()  # API server validation.
    PLUGIN = auto()  # The Priority or LimitRanger plugin, or Podwright if `standIn` replaces them.
    CONFIG = auto()  # Podwright's webhook or its ValidatingAdmissionPolicy.


class Finding(Struct, frozen=True):
    """A warning about an object, or a reason to deny it."""

    id: str
    denied_by: DeniedBy
    message: str
    path: str = ""  # A JSON pointer into the validated object.
    remediation: str = ""  # Set if a caller displays it separately; otherwise `message` ends with the remediation.

    @property
    def full_message(self) -> str:
        return f"{self.message}; {self.remediation}" if self.remediation else self.message

    @property
    def severity(self) -> Literal["warning", "error"]:
        return "warning" if self.denied_by is DeniedBy.NONE else "error"

    def as_warning(self, prefix: str = "") -> "Finding":
        """Return a copy that does not deny the object, with `prefix` prepended to its message."""
        return Finding(self.id, DeniedBy.NONE, prefix + self.message, self.path, self.remediation)

    def __str__(self) -> str:
        return f"{self.id}: {self.full_message}"


class Reason(Struct, frozen=True, gc=False, cache_hash=True):
    """Why a rule made a change."""

    rule: str
    source: str  # The object or setting that caused the change, as recorded in `podwright.dev/applied`.
    explanation: str


class SkipReason(Struct, frozen=True, gc=False):
    """Why a rule skipped a pod, as a clause about its workload, and the user's action if there is one."""

    cause: str
    remediation: str = ""

    def __str__(self) -> str:
        return f"{self.cause}; {self.remediation}" if self.remediation else self.cause


class MissingSpread(Struct, frozen=True, gc=False):
    """The content of the finding `spread/not-spread`."""

    reason: SkipReason
    # Empty if the pod has no constraint at all.
    topology_keys: tuple[str, ...] = ()
    is_only_after_rollout: bool = False
    suggests_opt_out: bool = True


class Change(Struct, frozen=True, gc=False):
    """One value that a rule set, at the JSON pointer `path`."""

    path: str
    value: Any
    reason: Reason


class AddOperation(Struct, tag_field="op", tag="add", gc=False):
    """A JSON Patch `add` operation."""

    path: str
    value: Any


class RemoveOperation(Struct, tag_field="op", tag="remove", gc=False):
    """A JSON Patch `remove` operation."""

    path: str


class Decision(Struct):
    """The result of one admission request."""

    allowed: bool = True
    patch: list[AddOperation | RemoveOperation] = []
    changes: list[Change] = []
    findings: list[Finding] = []
    port_reservation: HostPortReservation | None = None
    # The changes that `mode: observe` kept out of the patch.
    suppressed_changes: list[Change] = []
    # The rules that were skipped because a kind that they read is unavailable in the snapshot.
    skipped_rules: set[str] = set()
    # The configured topology keys that were dropped because too many nodes do not have the label.
    dropped_topology_keys: tuple[str, ...] = ()
    missing_spread: MissingSpread | None = None
    # Cache misses. The server fetches these objects from the API server and repeats the admission.
    missing_refs: set[ObjectRef] = set()


def apply_policy_mode(findings: list[Finding], policy: NamespacePolicy, resolver: PolicyResolver) -> list[Finding]:
    """Return `findings` with the webhook's denials removed if `policy` is exempt, or as warnings in observe mode."""
    if policy.exempt:
        return [finding for finding in findings if not is_webhook_denial(finding, resolver)]
    if policy.observe:
        prefix = "mode: enforce would deny this: "
        return [finding.as_warning(prefix) if is_webhook_denial(finding, resolver) else finding for finding in findings]
    return findings


def is_allowed(findings: list[Finding], resolver: PolicyResolver) -> bool:
    """Return True if the webhook allows an object with `findings`. The API server may still deny it."""
    return not any(is_webhook_denial(finding, resolver) for finding in findings)


def is_webhook_denial(finding: Finding, resolver: PolicyResolver) -> bool:
    """Return True if Podwright enforces `finding`, rather than the API server or a built-in plugin."""
    return finding.denied_by is DeniedBy.CONFIG or (finding.denied_by is DeniedBy.PLUGIN and resolver.replaces_plugins)
