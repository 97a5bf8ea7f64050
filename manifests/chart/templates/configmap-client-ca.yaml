{{- if .Values.clientCA }}
apiVersion: v1
kind: ConfigMap
metadata:
  name: podwright-client-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
data:
  ca.crt: {{ .Values.clientCA | toJson }}
{{- end }}
