{{- if (.Values.config.hosts).limits }}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podwright-hosts-limits
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podwright-hosts-limits
subjects:
  {{- include "podwright.subjects" . | nindent 2 }}
{{- end }}
