{{- if eq .Values.tls "cert-manager" }}
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: podwright-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  ca:
    secretName: podwright-ca
{{- end }}
