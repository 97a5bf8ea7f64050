{{- if ge (include "podwright.maxUpkeepAction" . | int) 1 }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwright-upkeep
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podwright-upkeep
subjects:
  {{- include "podwright.subjects" . | nindent 2 }}
{{- end }}
