{{- if not .Values.priorityClassName }}
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: podwright
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
# The highest user-definable priority. Some managed clusters allow the system classes only with a ResourceQuota.
value: 1000000000
description: Only for the pods of Podwright itself.
{{- end }}
