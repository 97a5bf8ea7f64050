{{- if .Values.monitoring }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- toYaml .Values.monitoringLabels | nindent 4 }}
spec:
  selector:
    matchLabels:
      {{- include "podwright.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      # Otherwise Prometheus renames the gauges' `namespace` label to `exported_namespace`.
      honorLabels: true
{{- end }}
