{{- if (.Values.config.hosts).ips }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwright-hosts-ips
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
rules:
  # Tracks the host ports in use, and deletes a pod that is unschedulable on its assigned node.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, delete]
{{- end }}
