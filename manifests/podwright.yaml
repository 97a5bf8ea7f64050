# Written by `make manifests` from webhook/install. Do not edit.
apiVersion: v1
kind: Namespace
metadata:
  name: podwright
  labels:
    app.kubernetes.io/name: podwright
    pod-security.kubernetes.io/enforce: restricted
---
apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata:
  name: podwright
  labels:
    app.kubernetes.io/name: podwright
value: 1000000000
description: Only for the pods of Podwright itself.
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwright
  labels:
    app.kubernetes.io/name: podwright
rules:
- apiGroups:
  - scheduling.k8s.io
  resources:
  - priorityclasses
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - limitranges
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - namespaces
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
  - watch
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - resourcequotas
  verbs:
  - list
  - watch
- apiGroups:
  - apps
  resources:
  - statefulsets
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - apps
  resources:
  - replicasets
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - replicationcontrollers
  verbs:
  - get
  - list
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - validatingadmissionpolicies
  resourceNames:
  - podwright-guard
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - validatingadmissionpolicybindings
  resourceNames:
  - podwright-guard
  verbs:
  - list
  - watch
  - create
  - patch
  - delete
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - validatingwebhookconfigurations
  resourceNames:
  - podwright
  verbs:
  - list
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  resourceNames:
  - zz-podwright
  verbs:
  - list
  - watch
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - validatingwebhookconfigurations
  resourceNames:
  - podwright
  verbs:
  - patch
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  resourceNames:
  - zz-podwright
  verbs:
  - patch
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwright
  labels:
    app.kubernetes.io/name: podwright
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podwright
subjects:
- kind: ServiceAccount
  name: podwright
  namespace: podwright
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
rules:
- apiGroups:
  - ""
  resources:
  - configmaps
  resourceNames:
  - podwright
  verbs:
  - list
  - watch
- apiGroups:
  - coordination.k8s.io
  resources:
  - leases
  resourceNames:
  - podwright
  verbs:
  - get
  - create
  - patch
  - update
- apiGroups:
  - ""
  resources:
  - serviceaccounts
  resourceNames:
  - podwright
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - secrets
  resourceNames:
  - podwright-tls
  verbs:
  - get
  - list
  - watch
  - create
  - patch
  - update
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: podwright
subjects:
- kind: ServiceAccount
  name: podwright
  namespace: podwright
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwright-upkeep
  labels:
    app.kubernetes.io/name: podwright
rules:
- apiGroups:
  - ""
  resources:
  - pods
  verbs:
  - list
  - watch
- apiGroups:
  - apps
  resources:
  - deployments
  verbs:
  - list
  - watch
- apiGroups:
  - ""
  resources:
  - persistentvolumeclaims
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - persistentvolumes
  verbs:
  - get
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: podwright-upkeep
  labels:
    app.kubernetes.io/name: podwright
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: ClusterRole
  name: podwright-upkeep
subjects:
- kind: ServiceAccount
  name: podwright
  namespace: podwright
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: podwright-tenant
  labels:
    app.kubernetes.io/name: podwright
rules:
- apiGroups:
  - scheduling.k8s.io
  resources:
  - priorityclasses
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - nodes
  verbs:
  - list
- apiGroups:
  - resource.k8s.io
  resources:
  - deviceclasses
  verbs:
  - list
- apiGroups:
  - ""
  resources:
  - persistentvolumes
  verbs:
  - get
- apiGroups:
  - ""
  resources:
  - configmaps
  resourceNames:
  - podwright
  verbs:
  - get
- apiGroups:
  - admissionregistration.k8s.io
  resources:
  - mutatingwebhookconfigurations
  resourceNames:
  - zz-podwright
  verbs:
  - get
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
data:
  config.yaml: |
    apiVersion: podwright.dev/v1
    kind: Config
---
apiVersion: v1
kind: Service
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  selector:
    app.kubernetes.io/name: podwright
    app.kubernetes.io/component: webhook
  ports:
  - name: https
    port: 443
    targetPort: https
  - name: metrics
    port: 8080
    targetPort: metrics
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  replicas: 2
  selector:
    matchLabels:
      app.kubernetes.io/name: podwright
      app.kubernetes.io/component: webhook
  strategy:
    type: RollingUpdate
    rollingUpdate:
      maxUnavailable: 0
      maxSurge: 1
  template:
    metadata:
      labels:
        app.kubernetes.io/name: podwright
        app.kubernetes.io/component: webhook
    spec:
      serviceAccountName: podwright
      priorityClassName: podwright
      enableServiceLinks: false
      securityContext:
        runAsNonRoot: true
        seccompProfile:
          type: RuntimeDefault
      affinity:
        nodeAffinity:
          requiredDuringSchedulingIgnoredDuringExecution:
            nodeSelectorTerms:
            - matchExpressions:
              - key: kubernetes.io/os
                operator: NotIn
                values:
                - windows
      topologySpreadConstraints:
      - topologyKey: kubernetes.io/hostname
        maxSkew: 1
        whenUnsatisfiable: DoNotSchedule
        nodeTaintsPolicy: Honor
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: podwright
            app.kubernetes.io/component: webhook
        matchLabelKeys:
        - pod-template-hash
      - topologyKey: topology.kubernetes.io/zone
        maxSkew: 1
        whenUnsatisfiable: ScheduleAnyway
        nodeTaintsPolicy: Honor
        labelSelector:
          matchLabels:
            app.kubernetes.io/name: podwright
            app.kubernetes.io/component: webhook
        matchLabelKeys:
        - pod-template-hash
      containers:
      - name: podwright
        image: podwright:0.1.0
        args:
        - serve
        - --namespace
        - podwright
        ports:
        - name: https
          containerPort: 8443
        - name: metrics
          containerPort: 8080
        readinessProbe:
          httpGet:
            path: /readyz
            port: metrics
          periodSeconds: 2
          timeoutSeconds: 3
          failureThreshold: 3
        livenessProbe:
          httpGet:
            path: /healthz
            port: metrics
          periodSeconds: 10
          timeoutSeconds: 3
          failureThreshold: 6
        resources:
          requests:
            cpu: 50m
            memory: 256Mi
          limits:
            memory: 512Mi
        securityContext:
          allowPrivilegeEscalation: false
          readOnlyRootFilesystem: true
          capabilities:
            drop:
            - ALL
        terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: podwright
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  selector:
    matchLabels:
      app.kubernetes.io/name: podwright
      app.kubernetes.io/component: webhook
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: zz-podwright
  labels:
    app.kubernetes.io/name: podwright
  annotations:
    admissions.enforcer/disabled: "true"
webhooks:
- name: pods.podwright.dev
  admissionReviewVersions:
  - v1
  clientConfig:
    service:
      namespace: podwright
      name: podwright
      port: 443
      path: /mutate
  failurePolicy: Ignore
  sideEffects: None
  timeoutSeconds: 3
  rules:
  - apiGroups:
    - ""
    resources:
    - pods
    apiVersions:
    - v1
    operations:
    - CREATE
    scope: '*'
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - kube-system
      - podwright
  reinvocationPolicy: IfNeeded
- name: mirror-pods.podwright.dev
  admissionReviewVersions:
  - v1
  clientConfig:
    service:
      namespace: podwright
      name: podwright
      port: 443
      path: /mutate
  failurePolicy: Ignore
  sideEffects: None
  timeoutSeconds: 3
  rules:
  - apiGroups:
    - ""
    resources:
    - pods
    apiVersions:
    - v1
    operations:
    - CREATE
    scope: '*'
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: In
      values:
      - kube-system
      - podwright
  matchConditions:
  - name: mirror
    expression: '''system:nodes'' in request.userInfo.?groups.orValue([]) && ''kubernetes.io/config.mirror'' in object.metadata.?annotations.orValue({}) && request.userInfo.username == ''system:node:'' + object.spec.?nodeName.orValue('''')'
  reinvocationPolicy: IfNeeded
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingWebhookConfiguration
metadata:
  name: podwright
  labels:
    app.kubernetes.io/name: podwright
  annotations:
    admissions.enforcer/disabled: "true"
webhooks:
- name: warnings.podwright.dev
  admissionReviewVersions:
  - v1
  clientConfig:
    service:
      namespace: podwright
      name: podwright
      port: 443
      path: /validate
  failurePolicy: Ignore
  sideEffects: None
  timeoutSeconds: 3
  rules:
  - apiGroups:
    - ""
    resources:
    - limitranges
    - replicationcontrollers
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    scope: '*'
  - apiGroups:
    - apps
    resources:
    - daemonsets
    - deployments
    - replicasets
    - statefulsets
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    scope: '*'
  - apiGroups:
    - batch
    resources:
    - cronjobs
    - jobs
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    scope: '*'
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: NotIn
      values:
      - kube-system
      - podwright
  matchConditions:
  - name: not-controller
    expression: '!(request.userInfo.username == ''system:kube-controller-manager'' || request.userInfo.username.startsWith(''system:serviceaccount:kube-system:''))'
- name: config.podwright.dev
  admissionReviewVersions:
  - v1
  clientConfig:
    service:
      namespace: podwright
      name: podwright
      port: 443
      path: /validate
  failurePolicy: Ignore
  sideEffects: None
  timeoutSeconds: 3
  rules:
  - apiGroups:
    - ""
    resources:
    - configmaps
    apiVersions:
    - v1
    operations:
    - CREATE
    - UPDATE
    scope: '*'
  namespaceSelector:
    matchExpressions:
    - key: kubernetes.io/metadata.name
      operator: In
      values:
      - podwright
  matchConditions:
  - name: is-config
    expression: object.metadata.name == 'podwright'
