{{- /* RBAC has no narrower permissions than to create, patch or delete any pod. This limits them to Podwright's writes. */}}
{{- if ge (include "podwright.maxUpkeepAction" . | int) 2 }}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: podwright-upkeep
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  {{- include "podwright.podPolicySpec" (list . "podwright") | nindent 2 }}
  {{- /* The spec ends with its validations. The API server compiles at most 100,000 characters per expression. */}}
  {{- range chunk 500 (.Values.config.exemptNamespaces | default list) }}
  - expression: >-
      request.operation != 'CREATE' || (request.namespace == '{{ $.Release.Namespace }}'
      || !request.namespace.matches('^({{ join "|" . | replace "*" ".*" }})$'))
    message: Podwright may not create a pod in an exempt namespace
  {{- end }}
{{- end }}
