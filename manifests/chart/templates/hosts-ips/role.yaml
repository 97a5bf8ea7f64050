{{- if (.Values.config.hosts).ips }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwright-hosts-ips
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
rules:
  # Host port reservations.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    verbs: [get, list, watch, create, update, delete]
{{- end }}
