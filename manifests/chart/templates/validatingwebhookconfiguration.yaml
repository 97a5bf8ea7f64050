{{- $isMirror := include "podwright.isMirror" . -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: podwright
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
  annotations:
    {{- include "podwright.webhookAnnotations" . | nindent 4 }}
webhooks:
  # Warns the client that applies a workload or a LimitRange. Skips controllers, which do not read warnings.
  - name: warnings.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/validate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [limitranges, replicationcontrollers]
        operations: [CREATE, UPDATE]
        scope: "*"
      - apiGroups: [apps]
        apiVersions: [v1]
        resources: [daemonsets, deployments, replicasets, statefulsets]
        operations: [CREATE, UPDATE]
        scope: "*"
      - apiGroups: [batch]
        apiVersions: [v1]
        resources: [cronjobs, jobs]
        operations: [CREATE, UPDATE]
        scope: "*"
    namespaceSelector:
      {{- include "podwright.nonSystemNamespaces" . | nindent 6 }}
    matchConditions:
      - name: not-controller
        expression: >-
          !(request.userInfo.username == 'system:kube-controller-manager'
          || request.userInfo.username.startsWith('system:serviceaccount:kube-system:'))
  # Denies an invalid config.
  - name: config.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/validate") | nindent 4 }}
    failurePolicy: Ignore
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [configmaps], operations: [CREATE, UPDATE], scope: "*"}
    namespaceSelector:
      matchExpressions:
        - key: kubernetes.io/metadata.name
          operator: In
          values: [{{ .Release.Namespace | quote }}]
    matchConditions:
      - name: is-config
        expression: object.metadata.name == 'podwright'
  {{- if .Values.config.standIn }}
  # Validates pods as the Priority and LimitRanger plugins do.
  - name: pods.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/validate") | nindent 4 }}
    failurePolicy: Fail
    sideEffects: None
    rules:
      - {apiGroups: [""], apiVersions: [v1], resources: [pods], operations: [CREATE], scope: "*"}
      - {apiGroups: [""], apiVersions: [v1], resources: [pods/resize], operations: [UPDATE], scope: "*"}
    namespaceSelector:
      {{- include "podwright.nonSystemNamespaces" . | nindent 6 }}
    matchConditions:
      - name: not-mirror
        expression: "!({{ $isMirror }})"
  # Validates PersistentVolumeClaims as LimitRanger does.
  - name: claims.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/validate") | nindent 4 }}
    failurePolicy: Fail
    sideEffects: None
    rules:
      - apiGroups: [""]
        apiVersions: [v1]
        resources: [persistentvolumeclaims]
        operations: [CREATE, UPDATE]
        scope: "*"
    namespaceSelector:
      {{- include "podwright.nonSystemNamespaces" . | nindent 6 }}
    matchConditions:
      - name: not-being-deleted
        expression: oldObject == null || !has(oldObject.metadata.deletionTimestamp)
  # Denies a second default class. Matches only default classes, since the API server creates the system classes
  # at startup, when no webhook can respond.
  - name: classes.podwright.dev
    {{- include "podwright.webhookCommonFields" (list . "/validate") | nindent 4 }}
    failurePolicy: Fail
    sideEffects: None
    rules:
      - apiGroups: [scheduling.k8s.io]
        apiVersions: [v1]
        resources: [priorityclasses]
        operations: [CREATE, UPDATE]
        scope: "*"
    matchConditions:
      - name: is-default
        expression: object.?globalDefault.orValue(false) == true
  {{- end }}
