{{- if (.Values.config.hosts).limits }}
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwright-hosts-limits
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
rules:
  # The placeholders.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch, create, delete]
  # Nominates a pending placeholder to its node.
  - apiGroups: [""]
    resources: [pods/status]
    verbs: [patch]
{{- end }}
