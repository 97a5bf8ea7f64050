{{- $mountsCertificate := ne .Values.tls "self" -}}
{{- $webhookPort := include "podwright.webhookPort" . -}}
{{- $metricsPort := include "podwright.metricsPort" . -}}
{{- if eq $webhookPort $metricsPort }}{{ fail "ports.webhook and ports.metrics must differ" }}{{ end -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  name: podwright
  namespace: {{ .Release.Namespace | quote }}
  labels:
    {{- include "podwright.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.replicas }}
  selector:
    matchLabels:
      {{- include "podwright.selectorLabels" . | nindent 6 }}
  strategy:
    type: RollingUpdate
    rollingUpdate:
      {{- if .Values.hostNetwork }}
      # A surge pod would need a spare node, since the old pods hold the ports on theirs.
      maxUnavailable: 1
      maxSurge: 0
      {{- else }}
      maxUnavailable: 0
      maxSurge: 1
      {{- end }}
  template:
    metadata:
      {{- include "podwright.podMetadata" (list . "webhook") | nindent 6 }}
    spec:
      serviceAccountName: podwright
      priorityClassName: {{ .Values.priorityClassName | default "podwright" | quote }}
      {{- if and .Values.config.standIn (not .Values.priorityClassName) }}
      # With the Priority plugin disabled, no admission step would set this for the first replica.
      priority: 1000000000
      {{- end }}
      {{- if .Values.hostNetwork }}
      hostNetwork: true
      dnsPolicy: ClusterFirstWithHostNet
      {{- end }}
      {{- include "podwright.commonPodFields" . | nindent 6 }}
      affinity:
        {{- include "podwright.affinity" . | nindent 8 }}
      topologySpreadConstraints:
        {{- $selector := dict "labelSelector" (dict "matchLabels" (include "podwright.selectorLabels" . | fromYaml)) }}
        {{- range .Values.topologySpreadConstraints }}
        - {{ ternary . (merge (deepCopy .) $selector) (hasKey . "labelSelector") | toYaml | indent 10 | trim }}
        {{- else }}
        # Unlike anti-affinity, a DoNotSchedule constraint still schedules all replicas on a single-node cluster.
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: DoNotSchedule
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              {{- include "podwright.selectorLabels" . | nindent 14 }}
          matchLabelKeys: [pod-template-hash]
        - topologyKey: topology.kubernetes.io/zone
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          nodeTaintsPolicy: Honor
          labelSelector:
            matchLabels:
              {{- include "podwright.selectorLabels" . | nindent 14 }}
          matchLabelKeys: [pod-template-hash]
        {{- end }}
      containers:
        - name: podwright
          {{- include "podwright.commonContainerFields" . | nindent 10 }}
          args:
            - serve
            - --namespace
            - {{ .Release.Namespace | quote }}
            {{- if ne $webhookPort "8443" }}
            - --port={{ $webhookPort }}
            {{- end }}
            {{- if ne $metricsPort "8080" }}
            - --metrics-port={{ $metricsPort }}
            {{- end }}
            {{- if $mountsCertificate }}
            - --tls-dir=/etc/podwright/tls
            {{- end }}
            {{- if .Values.clientCA }}
            - --client-ca=/etc/podwright/client-ca/ca.crt
            {{- end }}
          ports:
            - name: https
              containerPort: {{ $webhookPort }}
            - name: metrics
              containerPort: {{ $metricsPort }}
          readinessProbe:
            httpGet: {path: /readyz, port: metrics}
            periodSeconds: 2
            timeoutSeconds: 3
            failureThreshold: 3
          # Tolerates 60 s of failures: a restart clears the caches, which cannot sync while the API server is down.
          livenessProbe:
            httpGet: {path: /healthz, port: metrics}
            periodSeconds: 10
            timeoutSeconds: 3
            failureThreshold: 6
          {{- if or $mountsCertificate .Values.clientCA }}
          volumeMounts:
            {{- if $mountsCertificate }}
            - name: tls
              mountPath: /etc/podwright/tls
              readOnly: true
            {{- end }}
            {{- if .Values.clientCA }}
            - name: client-ca
              mountPath: /etc/podwright/client-ca
              readOnly: true
            {{- end }}
          {{- end }}
      {{- if or $mountsCertificate .Values.clientCA }}
      volumes:
        {{- if $mountsCertificate }}
        - name: tls
          secret:
            secretName: podwright-serving
        {{- end }}
        {{- if .Values.clientCA }}
        - name: client-ca
          configMap:
            name: podwright-client-ca
        {{- end }}
      {{- end }}
