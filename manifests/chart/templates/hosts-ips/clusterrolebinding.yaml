{{- if (.Values.config.hosts).ips }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwright-hosts-ips
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podwright-hosts-ips
subjects:
  {{- include "podwright.subjects" . | nindent 2 }}
{{- end }}
