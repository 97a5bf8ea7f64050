# kubeadm probes /livez and /readyz, which etcd 3.4.16 does not serve.
spec:
  containers:
  - name: etcd
    startupProbe: {httpGet: {path: /health}}
    livenessProbe: {httpGet: {path: /health}}
    readinessProbe: {httpGet: {path: /health}}
