apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "podwright.selectorLabels" . | nindent 6 }}
  maxUnavailable: 1
  # An unhealthy replica must not block a node drain.
  unhealthyPodEvictionPolicy: AlwaysAllow
