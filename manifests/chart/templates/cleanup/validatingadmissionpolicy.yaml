{{- if ge (include "podwright.maxUpkeepAction" . | int) 3 }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  {{- include "podwright.cleanupMetadata" 0 | nindent 2 }}
spec:
  {{- include "podwright.podPolicySpec" (list . "podwright-cleanup") | nindent 2 }}
{{- end }}
