{{- $maxAction := include "podwright.maxUpkeepAction" . | int }}
{{- if ge $maxAction 1 }}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwright-upkeep
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
rules:
  # action: report
  - apiGroups: [""]
    resources: [pods]
    verbs: [list, watch]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [list, watch]
  - apiGroups: [""]
    resources: [persistentvolumeclaims]
    verbs: [get]
  - apiGroups: [""]
    resources: [persistentvolumes]
    verbs: [get]
  {{- if ge $maxAction 2 }}
  # action: order. The ValidatingAdmissionPolicy podwright-upkeep limits every write to a pod.
  - apiGroups: [""]
    resources: [pods]
    verbs: [patch]
  - apiGroups: [storage.k8s.io]
    resources: [storageclasses]
    verbs: [get]
  {{- end }}
  {{- if ge $maxAction 3 }}
  # action: move
  - apiGroups: [""]
    resources: [pods/eviction]
    verbs: [create]
  - apiGroups: [""]
    resources: [pods]
    verbs: [get, create]
  # OwnerReferencesPermissionEnforcement requires this for the hand-over. The policy denies a deletion.
  - apiGroups: [""]
    resources: [pods]
    verbs: [delete]
  - apiGroups: [apps]
    resources: [deployments]
    verbs: [get]
  - apiGroups: [policy]
    resources: [poddisruptionbudgets]
    verbs: [list]
  - apiGroups: [autoscaling]
    resources: [horizontalpodautoscalers]
    verbs: [list]
  - apiGroups: [""]
    resources: [events]
    verbs: [create]
  {{- end }}
{{- end }}
