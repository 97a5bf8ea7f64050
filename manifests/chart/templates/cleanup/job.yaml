{{- /* Helm deletes the permissions before the server stops, so the server cannot roll back its moves itself. */}}
{{- if ge (include "podwright.maxUpkeepAction" . | int) 3 }}
apiVersion: batch/v1
kind: Job
metadata:
  {{- include "podwright.cleanupMetadata" 3 | nindent 2 }}
  namespace: {{ .Release.Namespace | quote }}
spec:
  # Shorter than Helm's default timeout of 300 s.
  activeDeadlineSeconds: 240
  backoffLimit: 3
  template:
    metadata:
      {{- include "podwright.podMetadata" (list . "cleanup") | nindent 6 }}
    spec:
      serviceAccountName: podwright-cleanup
      restartPolicy: Never
      {{- include "podwright.commonPodFields" . | nindent 6 }}
      affinity:
        {{- pick (include "podwright.affinity" . | fromYaml) "nodeAffinity" | toYaml | nindent 8 }}
      containers:
        - name: cleanup
          args: [cleanup, --in-cluster]
          {{- include "podwright.commonContainerFields" . | nindent 10 }}
{{- end }}
