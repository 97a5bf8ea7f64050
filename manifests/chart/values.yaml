# Podwright's config, as docs/config.md describes it.
config:
  apiVersion: podwright.dev/v1
  kind: Config

# The image that you built and pushed, as NAME:TAG or NAME@sha256:DIGEST.
image: podwright:0.1.0

# As in a pod spec.
imagePullSecrets: []

# The source of the serving certificate: self, cert-manager or files.
tls: self

# With tls: files, the PEM of the CA that signed the serving certificate.
caBundle: ""

# The PEM of a CA. If set, clients must present a certificate that it signed.
clientCA: ""

# Limit the pods' traffic to reviews, metrics and the API server.
networkPolicy: false

# Add a ServiceMonitor and a PrometheusRule for the Prometheus Operator.
monitoring: false

# The labels by which your Prometheus selects those two.
monitoringLabels:
  app.kubernetes.io/name: podwright

# With fewer than two, pods are admitted unmutated during a restart.
replicas: 2

# As in a container.
resources:
  requests:
    cpu: 50m
    memory: 256Mi
  limits:
    memory: 512Mi

# As in a pod spec.
nodeSelector: {}

# As in a pod spec.
tolerations: []

# Annotations for the server's pods.
podAnnotations: {}

# Labels for the server's pods. They cannot replace those that its Service selects.
podLabels: {}

# Annotations for the server's ServiceAccount.
serviceAccountAnnotations: {}

# An existing PriorityClass for the server's pods. If empty, the chart creates the class `podwright`.
priorityClassName: ""

# As in a pod spec. Unless it has a required node affinity, one is added that excludes Windows nodes.
affinity: {}

# As in a pod spec; a constraint without a labelSelector selects the server's pods.
# If empty, the replicas must spread over nodes, and prefer to spread over zones.
topologySpreadConstraints: []

# Use the node's network, for a control plane that cannot reach pod addresses. Each replica then needs its own node.
hostNetwork: false

# The container's ports. With hostNetwork, they must be free on the nodes.
ports:
  webhook: 8443
  metrics: 8080
