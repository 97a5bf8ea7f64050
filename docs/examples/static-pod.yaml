apiVersion: v1
kind: Pod
metadata: {name: haproxy, namespace: kube-system}
spec:
  priorityClassName: system-node-critical
  hostNetwork: true
  containers:
  - {name: haproxy, image: "haproxy:3.2"}
