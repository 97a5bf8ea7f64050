"""Runs the checks of the installation, and of the cluster against the config."""

from collections.abc import Awaitable, Callable

from webhook.cluster.client import ApiClient, ForbiddenError
from webhook.reports.doctor import certificates, config, dry_runs, hosts, install, spread, upkeep
from webhook.reports.doctor.context import CheckContext, CheckResult, DoctorReport, load_check_context
from webhook.reports.live.reader import FORBIDDEN
from webhook.reports.model import ProgressCallback, ignore_progress

# Each check adds findings to its `CheckResult` and returns a short summary. Causes are checked before their effects.
CHECKS: dict[str, Callable[[CheckContext, CheckResult], Awaitable[str]]] = {
    "config": config.check_live_config,
    "registration": install.check_webhook_configurations,
    "replicas": install.check_replicas,
    "rights": install.check_permissions,
    "certificates": certificates.check_certificates,
    "webhook": dry_runs.check_webhook,
    "guard": install.check_admission_policy,
    "plugins": dry_runs.check_admission_plugins,
    "classes": config.check_priority_classes,
    "spread": spread.check_spread,
    "dedicated hosts": hosts.check_dedicated_hosts,
    "host limits": hosts.check_host_limits,
    "host IPs": hosts.check_host_ips,
    "upkeep": upkeep.check_rebalancing,
    "workloads": config.check_workloads,
}


async def run_doctor_checks(
    client: ApiClient, install_namespace: str, test_namespace: str | None, progress: ProgressCallback = ignore_progress
) -> DoctorReport:
    """Run all `CHECKS`. A check whose request is denied gets a warning, and the others still run."""
    context = await load_check_context(client, install_namespace, test_namespace, progress)
    checks = [CheckResult(name) for name in CHECKS]
    for check in checks:
        try:
            check.summary = await CHECKS[check.name](context, check)
        except ForbiddenError as error:
            check.summary = "not checked in full"
            check.add_warning(FORBIDDEN, str(error), "Run doctor as a user with that permission.")
    return DoctorReport(checks)
