{{- if ge (include "podwright.maxUpkeepAction" . | int) 3 }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  {{- include "podwright.cleanupMetadata" 0 | nindent 2 }}
spec:
  policyName: podwright-cleanup
  validationActions: [Deny]
{{- end }}
