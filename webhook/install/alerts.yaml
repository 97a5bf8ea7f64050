groups:
- name: podwright
  rules:
  - alert: PodwrightDown
    expr: absent(podwright_ready == 1)
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: No replica is ready, so pods are admitted unchanged, or refused with standIn.
      description: Read /readyz and the log of a replica.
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
      description: Renewal is overdue; read the log of the Lease holder, or check whatever issues the certificate.
  - alert: PodwrightCertificateUnusable
    expr: podwright_certificate_valid == 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: The newest certificate cannot be used, so the last good one is served.
      description: The replica's log names the cause.
  - alert: PodwrightConfigInvalid
    expr: podwright_config_valid == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: The config is invalid or gone, so the last good one is in force.
      description: Mend ConfigMap podwright before a replica restarts; the log names the line.
  - alert: PodwrightCacheStale
    expr: podwright_cache_stale == 1
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: A cache is behind the cluster, so the rules go by its last known state and the controllers wait.
      description: Check the replica's path to the API server, and its RBAC rights.
  - alert: PodwrightCutOff
    expr: podwright_cache_cut_off == 1
    for: 1m
    labels:
      severity: critical
    annotations:
      summary: Reviews reach a replica that cannot watch the cluster, so it withholds what could get a pod refused.
      description: Check the replica's path to the API server, and its RBAC rights. Pods that it admits now may miss a rule.
  - alert: PodwrightNotRegistered
    expr: max by (kind) (podwright_registered) == 0
    for: 5m
    labels:
      severity: critical
    annotations:
      summary: A webhook configuration is missing, so the API server does not call Podwright.
      description: Apply the manifests again, unless you switched it off.
  - alert: PodwrightControllerFailing
    expr: sum by (controller) (increase(podwright_controller_errors_total[5m])) > 0 or max by (controller) (podwright_controller_lacks_rights) > 0
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: A controller keeps failing or lacks its rights. If it is the guard, the config's restrictions may not hold.
      description: The log of the Lease holder names the cause, and so does podwright doctor.
  - alert: PodwrightWorkloadsSkewed
    expr: max(podwright_workloads_skewed) > 0
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: Workloads have more replicas in one zone or rack than they need to.
      description: podwright topology -A names them, each with what would mend it.
  - alert: PodwrightPodsMissed
    expr: max(podwright_pods_missed) > 0
    for: 15m
    labels:
      severity: warning
    annotations:
      summary: Pods run without the priority, hosts or resources that the config gives new pods.
      description: 'podwright audit -A names them. Restart them, or set upkeep.action: move.'
  - alert: PodwrightMovesUndone
    expr: sum(increase(podwright_moves_total{outcome="undone"}[3h])) > 3 and sum(increase(podwright_moves_total{outcome="done"}[3h])) == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Moves keep being undone, and none succeeds.
      description: kubectl get events -A --field-selector reason=MoveUndone gives the cause of each, such as a full zone.
  - alert: PodwrightLevelDropped
    expr: sum(increase(podwright_decisions_total{rule="spread",outcome="dropped"}[1h])) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Pods are not spread over a level, because too many nodes lack its label.
      description: podwright doctor names the nodes.
  - alert: PodwrightDefaultClassMissing
    expr: max(podwright_default_classes_missing) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: priority.default names a PriorityClass that does not exist, so pods do not get it.
      description: Create the class, or change the setting.
  - alert: PodwrightNoLeader
    expr: max(podwright_leader) == 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: No replica holds the Lease, so nothing renews certificates, updates the guard or measures workloads.
      description: The log says why the Lease cannot be held.
  - alert: PodwrightNodeOverLimit
    expr: max(podwright_nodes_over_limit) > 0
    for: 30m
    labels:
      severity: warning
    annotations:
      summary: The pods of a node request more than hosts.limits allows.
      description: The log of the Lease holder names the node; move pods off it, or raise the limit.
  - alert: PodwrightReviewErrors
    expr: sum(rate(podwright_reviews_total{outcome="error"}[5m])) > 0
    for: 5m
    labels:
      severity: warning
    annotations:
      summary: Reviews end in an internal error.
      description: This is a bug; report it with the stack from the log.
  - alert: PodwrightSlow
    expr: histogram_quantile(0.99, sum by (le) (rate(podwright_review_duration_seconds_bucket[5m]))) > 0.5
    for: 10m
    labels:
      severity: warning
    annotations:
      summary: One review in a hundred takes over half a second; the API server gives up after three.
      description: Check for CPU starvation and for a slow API server.
