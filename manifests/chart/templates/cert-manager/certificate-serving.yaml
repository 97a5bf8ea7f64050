{{- if eq .Values.tls "cert-manager" }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: podwright-serving
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  dnsNames:
    - podwright.{{ .Release.Namespace }}.svc
  secretName: podwright-serving
  usages: [digital signature, server auth]
  privateKey:
    algorithm: ECDSA
    size: 256
    rotationPolicy: Always
  issuerRef:
    kind: Issuer
    name: podwright-ca
{{- end }}
