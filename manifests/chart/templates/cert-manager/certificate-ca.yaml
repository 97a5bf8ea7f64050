{{- if eq .Values.tls "cert-manager" }}
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: podwright-ca
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  isCA: true
  commonName: Podwright CA
  secretName: podwright-ca
  duration: 87600h0m0s
  privateKey:
    algorithm: ECDSA
    size: 256
    rotationPolicy: Never
  issuerRef:
    kind: Issuer
    name: podwright-self-signed
{{- end }}
