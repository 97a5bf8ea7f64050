{{- if ge (include "podwright.maxUpkeepAction" . | int) 3 }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  {{- include "podwright.cleanupMetadata" 2 | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podwright-cleanup
subjects:
  - kind: ServiceAccount
    name: podwright-cleanup
    namespace: {{ .Release.Namespace | quote }}
{{- end }}
