{{- if (.Values.config.hosts).ips }}
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podwright-hosts-ips
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podwright-hosts-ips
subjects:
  {{- include "podwright.subjects" . | nindent 2 }}
{{- end }}
