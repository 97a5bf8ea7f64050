{{- if ge (include "podwright.maxUpkeepAction" . | int) 3 }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  {{- include "podwright.cleanupMetadata" 1 | nindent 2 }}
rules:
  # OwnerReferencesPermissionEnforcement requires `delete` for a change of ownerReferences.
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, patch, delete]
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
{{- end }}
