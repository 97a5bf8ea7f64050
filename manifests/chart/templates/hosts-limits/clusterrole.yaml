{{- if (.Values.config.hosts).limits }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwright-hosts-limits
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
rules:
  # The placeholders' class, and this role as its owner.
  - apiGroups: [scheduling.k8s.io]
    resources: [priorityclasses]
    resourceNames: [podwright-placeholder]
    verbs: [create, patch, delete]
  - apiGroups: [rbac.authorization.k8s.io]
    resources: [clusterroles]
    resourceNames: [podwright-hosts-limits]
    verbs: [get]
{{- end }}
