{{- if ge (include "podwright.maxUpkeepAction" . | int) 3 }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "podwright.cleanupMetadata" 1 | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
{{- end }}
