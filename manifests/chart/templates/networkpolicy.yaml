{{- if .Values.networkPolicy }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  podSelector:
    matchLabels:
      {{- include "podwright.selectorLabels" . | nindent 6 }}
  policyTypes: [Ingress, Egress]
  # No selector can match the API server, so its traffic is limited only by port.
  ingress:
    - ports:
        - {protocol: TCP, port: {{ include "podwright.webhookPort" . }}}
    - from:
        - namespaceSelector: {}
      ports:
        - {protocol: TCP, port: {{ include "podwright.metricsPort" . }}}
  egress:
    - ports:
        - {protocol: TCP, port: 443}
        - {protocol: TCP, port: 6443}
        - {protocol: TCP, port: 8443}
{{- end }}
