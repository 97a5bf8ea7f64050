{{- $isMirror := include "podwright.isMirror" . -}}
{{- /* Reserving a host port is the only side effect that a review can have. */ -}}
{{- $sideEffects := (.Values.config.hosts).ips | empty | ternary "None" "NoneOnDryRun" -}}
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: zz-podwright
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
  annotations:
    {{- include "podwright.webhookAnnotations" . | nindent 4 }}
webhooks:
  {{- if not .Values.config.standIn }}
  # Pods in non-system namespaces, including mirror pods, which avoids evaluating a CEL condition for every pod.
  - name: pods.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/mutate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: {{ $sideEffects }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
    namespaceSelector:
      {{- include "podwright.nonSystemNamespaces" . | nindent 6 }}
  # In the system namespaces, only mirror pods.
  - name: mirror-pods.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/mutate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: {{ $sideEffects }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
    namespaceSelector:
      {{- include "podwright.systemNamespaces" . | nindent 6 }}
    matchConditions:
      - name: mirror
        expression: "{{ $isMirror }}"
  {{- else }}
  # Replaces the Priority and LimitRanger plugins, so it fails closed.
  - name: pods.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/mutate") | nindent 4 }}
    failurePolicy: Fail
    sideEffects: {{ $sideEffects }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/resize], operations: [UPDATE], scope: "*"}
    namespaceSelector:
      {{- include "podwright.nonSystemNamespaces" . | nindent 6 }}
    matchConditions:
      - name: not-mirror
        expression: "!({{ $isMirror }})"
  # Mirror pods fail open.
  - name: mirror-pods.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/mutate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: {{ $sideEffects }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
    matchConditions:
      - name: mirror
        expression: "{{ $isMirror }}"
  # The system namespaces fail open too, or Podwright's pods could not start while it is down.
  - name: system-pods.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/mutate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: {{ $sideEffects }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/resize], operations: [UPDATE], scope: "*"}
    namespaceSelector:
      {{- include "podwright.systemNamespaces" . | nindent 6 }}
    matchConditions:
      - name: not-mirror
        expression: "!({{ $isMirror }})"
  # The Priority plugin restores these fields if an update omits them, as `kubectl replace` does.
  - name: pod-updates.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/mutate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: {{ $sideEffects }}
    reinvocationPolicy: IfNeeded
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [UPDATE], scope: "*"}
    matchConditions:
      - name: omits-priority
        expression: >-
          (!has(object.spec.priority) && has(oldObject.spec.priority))
          || (!has(object.spec.preemptionPolicy) && has(oldObject.spec.preemptionPolicy))
  {{- end }}
