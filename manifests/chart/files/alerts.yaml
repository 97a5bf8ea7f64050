# Written by `make manifests` from webhook/install. Do not edit.
groups:
- name: podwright
  rules:
  - alert: PodwrightDown
    expr: absent(podwright_ready == 1)
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No replica is ready, so pods are admitted unmutated, or denied with standIn.
      description: Check /readyz and the log of a replica.
  - alert: PodwrightNotCalled
    expr: sum(rate(apiserver_admission_webhook_fail_open_count{name=~".+[.]podwright[.]dev"}[5m])) > 0
    for: 10m
    labels:
      severity: critical
    annotations:
      summary: The API server fails to call Podwright, and admits pods without it.
      description: Run podwright doctor.
  - alert: PodwrightCertificateExpiring
    expr: podwright_certificate_expiry_timestamp_seconds - time() < 14 * 86400
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The serving certificate expires within 14 days.
      description: Renewal is overdue; check the leader's log, or the external issuer of the certificate.
  - alert: PodwrightCertificateUnusable
    expr: podwright_certificate_valid == 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The newest certificate cannot be used, so the last valid one is served.
      description: See the replica's log for the cause.
  - alert: PodwrightConfigInvalid
    expr: podwright_config_valid == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: The config is invalid or deleted, so the last valid one is active.
      description: Fix ConfigMap podwright before a replica restarts; the log has the line number.
  - alert: PodwrightCacheStale
    expr: podwright_cache_stale == 1
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A cache is stale, so the rules use its last known state and the controllers wait.
      description: Check the replica's connection to the API server and its RBAC permissions.
  - alert: PodwrightCutOff
    expr: podwright_cache_cut_off == 1
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: A replica receives reviews but its watches are failing, so it skips rules whose stale input could get a pod denied.
      description: Check the replica's connection to the API server and its RBAC permissions. Pods that it admits meanwhile may not be fully mutated.
  - alert: PodwrightNotRegistered
    expr: max by (kind) (podwright_registered) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: A webhook configuration is missing, so the API server does not call Podwright.
      description: Reapply the manifests, unless the deletion was intended.
  - alert: PodwrightControllerFailing
    expr: sum by (controller) (increase(podwright_controller_errors_total[5m])) > 0 or max by (controller) (podwright_controller_lacks_rights) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: A controller fails repeatedly or is missing RBAC permissions. If its label is guard, the config's restrictions may not be enforced.
      description: See the leader's log, or run podwright doctor.
  - alert: PodwrightWorkloadsAtRisk
    expr: max by (namespace) (podwright_workloads_at_risk) > 0
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: Workloads would lose every replica or their quorum with one zone or rack.
      description: podwright topology -A lists them, each with the domain and a remediation.
  - alert: PodwrightWorkloadsSkewed
    expr: max by (namespace) (podwright_workloads_skewed) > 0
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: Workloads have more replicas in one zone or rack than necessary.
      description: podwright topology -A lists them, each with a rebalancing plan.
  - alert: PodwrightPodsMissed
    expr: max by (namespace) (podwright_pods_missed) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Pods run without the priority, hosts or resources that the config sets on new pods.
      description: 'podwright audit -A lists them. Restart them; upkeep.action: move replaces only those without their priority or dedicated pool.'
  - alert: PodwrightMovesUndone
    expr: sum(increase(podwright_moves_total{outcome="undone"}[3h])) > 3 and sum(increase(podwright_moves_total{outcome="done"}[3h])) == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Moves are repeatedly rolled back, and none succeeds.
      description: kubectl get events -A --field-selector reason=MoveUndone shows each cause, such as a zone without free capacity.
  - alert: PodwrightLevelDropped
    expr: sum(increase(podwright_decisions_total{rule="spread",outcome="dropped"}[1h])) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Pods are not spread over a topology key, because too many nodes are missing that label.
      description: podwright doctor lists the nodes.
  - alert: PodwrightDefaultClassMissing
    expr: max(podwright_default_classes_missing) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: priority.default names a PriorityClass that does not exist, so it is not applied to pods.
      description: Create the class, or change the setting.
  - alert: PodwrightNoLeader
    expr: max(podwright_leader) == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: No replica holds the Lease, so certificates are not renewed, the ValidatingAdmissionPolicy is not updated and skew is not measured.
      description: See the log for why the Lease cannot be acquired.
  - alert: PodwrightNodeOverLimit
    expr: max(podwright_nodes_over_limit) > 0
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The pods of a node request more than hosts.limits allows.
      description: The leader's log names the node; move pods off it, or raise the limit.
  - alert: PodwrightReviewErrors
    expr: sum(rate(podwright_reviews_total{outcome="error"}[5m])) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Reviews fail with an internal error.
      description: This is a bug; report it with the stack trace from the log.
  - alert: PodwrightSlow
    expr: histogram_quantile(0.99, sum by (le) (rate(podwright_review_duration_seconds_bucket[5m]))) > 0.5
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: The 99th percentile of review latency exceeds 0.5 s; the webhook timeout is 3 s.
      description: Check for CPU starvation and for a slow API server.
