apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
rules:
  # The config.
  - apiGroups: [""]
    resources: [configmaps]
    resourceNames: [podwright]
    verbs: [list, watch]
  # Leader election.
  - apiGroups: [coordination.k8s.io]
    resources: [leases]
    resourceNames: [podwright]
    verbs: [get, create, patch, update]
  # The owner of the Lease and the Secret.
  - apiGroups: [""]
    resources: [serviceaccounts]
    resourceNames: [podwright]
    verbs: [get]
  {{- if eq .Values.tls "self" }}
  # The certificates.
  - apiGroups: [""]
    resources: [secrets]
    resourceNames: [podwright-tls]
    verbs: [get, list, watch, create, patch, update]
  {{- end }}
