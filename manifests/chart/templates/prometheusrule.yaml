{{- if .Values.monitoring }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml .Values.monitoringLabels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
