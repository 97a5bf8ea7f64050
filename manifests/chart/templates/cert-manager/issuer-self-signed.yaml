{{- if eq .Values.tls "cert-manager" }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: podwright-self-signed
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  selfSigned: {}
{{- end }}
