{{/* The labels of every object. Names are fixed too, since a cluster has only one release. */}}
{{- define "podwright.labels" -}}
app.kubernetes.io/name: podwright
{{- end }}

{{/* The labels that select the server's pods. */}}
{{- define "podwright.selectorLabels" -}}
{{ include "podwright.labels" . }}
app.kubernetes.io/component: webhook
{{- end }}

{{/* The subjects of every role binding. */}}
{{- define "podwright.subjects" -}}
- kind: ServiceAccount
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
{{- end }}

{{/* The annotations of both webhook configurations. The first stops AKS from editing their selectors. */}}
{{- define "podwright.webhookAnnotations" -}}
admissions.enforcer/disabled: "true"
{{- if eq .Values.tls "cert-manager" }}
cert-manager.io/inject-ca-from: {{ .Release.Namespace }}/podwright-ca
{{- end }}
{{- end }}

{{/* The fields that all webhooks share. Takes a list of the root context and the URL path. */}}
{{- define "podwright.webhookCommonFields" -}}
{{- $root := first . -}}
admissionReviewVersions: [v1]
timeoutSeconds: 3
clientConfig:
  service:
    namespace: {{ $root.Release.Namespace | quote }}
    name: podwright
    port: 443
    path: {{ last . }}
  {{- if eq $root.Values.tls "files" }}
  caBundle: {{ required "tls: files requires caBundle" $root.Values.caBundle | b64enc | quote }}
  {{- end }}
{{- end }}

{{/* A namespaceSelector for kube-system and the release's namespace. */}}
{{- define "podwright.systemNamespaces" -}}
matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: In
    values: [kube-system, {{ .Release.Namespace | quote }}]
{{- end }}

{{/* A namespaceSelector for all other namespaces. */}}
{{- define "podwright.nonSystemNamespaces" -}}
matchExpressions:
  - key: kubernetes.io/metadata.name
    operator: NotIn
    values: [kube-system, {{ .Release.Namespace | quote }}]
{{- end }}

{{/* CEL that is true when a kubelet creates the mirror pod of one of its static pods. */}}
{{- define "podwright.isMirror" -}}
'system:nodes' in request.userInfo.?groups.orValue([])
{{- "" }} && 'kubernetes.io/config.mirror' in object.metadata.?annotations.orValue({})
{{- "" }} && request.userInfo.username == 'system:node:' + object.spec.?nodeName.orValue('')
{{- end }}

{{/* The highest `upkeep.action` in the config or any override: 0 none, 1 report, 2 order, 3 move. */}}
{{- define "podwright.maxUpkeepAction" -}}
{{- $actionIndexes := dict "none" 0 "report" 1 "order" 2 "move" 3 -}}
{{- $maxIndex := get $actionIndexes ((.Values.config.upkeep).action | default "report") -}}
{{- range .Values.config.overrides -}}
{{- $maxIndex = max $maxIndex (get $actionIndexes ((.upkeep).action | default "none")) -}}
{{- end -}}
{{ $maxIndex }}
{{- end }}

{{/* Non-empty if any entry of `spread.levels` in the config or an override is DoNotSchedule. */}}
{{- define "podwright.hasHardConstraint" -}}
{{- range append (.Values.config.overrides | default list) .Values.config -}}
{{- range (.spread).levels -}}
{{- if eq (.whenUnsatisfiable | default "") "DoNotSchedule" }}yes{{ end -}}
{{- end -}}
{{- end -}}
{{- end }}

{{/* The spec of the policy that limits a ServiceAccount's pod writes. Takes a list of the root context and its name. */}}
{{- define "podwright.podPolicySpec" -}}
{{- $root := first . -}}
{{ $root.Files.Get "files/pod-policy.yaml" | replace "INSTALL_NAMESPACE" $root.Release.Namespace | replace "ACCOUNT_NAME" (last .) | trim }}
{{- end }}

{{/* The metadata of the objects that run `podwright cleanup` after an uninstall. Takes the hook's weight. */}}
{{- define "podwright.cleanupMetadata" -}}
name: podwright-cleanup
labels:
  {{- include "podwright.labels" . | nindent 2 }}
annotations:
  helm.sh/hook: post-delete
  helm.sh/hook-weight: {{ . | quote }}
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end }}

{{/* The pod spec fields that the server and the cleanup Job share. */}}
{{- define "podwright.commonPodFields" -}}
enableServiceLinks: false
# runAsUser is unset, so the UID comes from the image or from the platform, as on OpenShift.
securityContext:
  runAsNonRoot: true
  seccompProfile:
    type: RuntimeDefault
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.nodeSelector }}
nodeSelector:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- with .Values.tolerations }}
tolerations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The container fields that the server and the cleanup Job share. */}}
{{- define "podwright.commonContainerFields" -}}
image: {{ .Values.image | quote }}
resources:
  {{- toYaml .Values.resources | nindent 2 }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities:
    drop: [ALL]
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{/* The pod template's metadata. Takes a list of the root context and the component. */}}
{{- define "podwright.podMetadata" -}}
{{- $root := first . -}}
{{- $labels := include "podwright.labels" $root | fromYaml | merge (dict "app.kubernetes.io/component" (last .)) -}}
labels:
  {{- merge $labels ($root.Values.podLabels | default dict) | toYaml | nindent 2 }}
{{- with $root.Values.podAnnotations }}
annotations:
  {{- toYaml . | nindent 2 }}
{{- end }}
{{- end }}

{{/* The value `affinity`. Unless it has a required node affinity, one is added that excludes Windows nodes. */}}
{{- define "podwright.affinity" -}}
{{- $term := dict "matchExpressions" (list (dict "key" "kubernetes.io/os" "operator" "NotIn" "values" (list "windows"))) -}}
{{- $nodeAffinity := dict "requiredDuringSchedulingIgnoredDuringExecution" (dict "nodeSelectorTerms" (list $term)) -}}
{{ merge (.Values.affinity | default dict | deepCopy) (dict "nodeAffinity" $nodeAffinity) | toYaml }}
{{- end }}

{{/* The container's ports. The defaults are repeated for `helm upgrade --reuse-values`, which ignores values.yaml. */}}
{{- define "podwright.webhookPort" -}}{{ (.Values.ports).webhook | default 8443 | int }}{{- end }}
{{- define "podwright.metricsPort" -}}{{ (.Values.ports).metrics | default 8080 | int }}{{- end }}
