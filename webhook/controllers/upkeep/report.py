"""`upkeep.action: report`: counts skewed workloads, workloads at risk and unmutated pods. It writes nothing."""

import logging

from webhook.api.meta import ObjectRef
from webhook.controllers.base import ControllerContext
from webhook.controllers.upkeep.base import WorkloadController
from webhook.install.parameters import FEATURE_UPKEEP_REPORT
from webhook.placement.feasibility import Feasibility
from webhook.placement.movability import MoveCause, find_permanent_skip_reason
from webhook.placement.risk import find_risk
from webhook.placement.workloads import Workload

log = logging.getLogger(__name__)


class ReportController(WorkloadController):
    name = feature = FEATURE_UPKEEP_REPORT
    action, debounce_seconds = "report", 0.5

    def __init__(self, context: ControllerContext) -> None:
        super().__init__(context)
        self._metrics = metrics = context.metrics
        self._gauges = metrics.skewed_workloads, metrics.at_risk_workloads, metrics.unmutated_pods
        for gauge in self._gauges:
            gauge.has_namespace_label = lambda: context.resolver.config.metrics.namespace_label
        self._logged_risks: set[ObjectRef] = set()

    async def reconcile_workload(self, workload: Workload) -> None:
        if not workload.pods or not self.get_policy(workload).allows_action("report"):
            self._logged_risks.discard(workload.ref)
            for gauge in self._gauges:
                gauge.set_count(workload.ref, 0)
            return
        await self._record_unmutated_pods(workload)
        feasibility = self.build_feasibility(workload)
        self._record_risk(feasibility)  # Risk does not depend on volumes, so a failed read of one cannot hide it.
        self._record_skew(await self.add_volumes_if_skewed(feasibility))
        self.schedule_skew_recheck(feasibility)

    def clear_shared_state(self) -> None:
        super().clear_shared_state()
        for gauge in self._gauges:
            gauge.clear()

    def _record_risk(self, feasibility: Feasibility) -> None:
        ref, risk = feasibility.workload.ref, find_risk(feasibility)
        self._metrics.at_risk_workloads.set_count(ref, risk is not None)
        if risk is None:
            self._logged_risks.discard(ref)
        # Nearly every workload is at risk while its replicas start, which is not worth a line.
        elif ref not in self._logged_risks and len(feasibility.serving_pods) >= risk.replica_count:
            self._logged_risks.add(ref)
            log.info("%s is at risk: %s; podwright topology -n %s gives the remediation", ref, risk, ref.namespace)

    def _record_skew(self, feasibility: Feasibility) -> None:
        if self._metrics.skewed_workloads.set_count(ref := feasibility.workload.ref, feasibility.is_skewed):
            skip_reason = find_permanent_skip_reason(feasibility, MoveCause.SKEW)
            suffix = f"; restart it, since no pod is moved while {skip_reason}" if skip_reason else ""
            log.info("%s is skewed: %s%s", ref, feasibility.distribution, suffix)

    async def _record_unmutated_pods(self, workload: Workload) -> None:
        rules_by_pod = await self.find_unmutated_pods(workload)
        if self._metrics.unmutated_pods.set_count(workload.ref, len(rules_by_pod)):
            rules = sorted(frozenset().union(*rules_by_pod.values()))
            log.info("pods of %s were not mutated by these rules: %s", workload.ref, ", ".join(rules))
