{{- if ge (include "podwright.maxUpkeepAction" . | int) 2 }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: podwright-upkeep
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  policyName: podwright-upkeep
  validationActions: [Deny]
{{- end }}
