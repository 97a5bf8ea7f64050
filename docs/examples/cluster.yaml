apiVersion: scheduling.k8s.io/v1
kind: PriorityClass
metadata: {name: standard}
value: 1000
---
apiVersion: v1
kind: LimitRange
metadata: {name: sizes, namespace: shop}
spec:
  limits:
  - type: Pod
    min: {cpu: 10m, memory: 5Mi}
    max: {cpu: 500m, memory: 750Mi}
  - type: Container
    min: {cpu: 10m, memory: 5Mi}
    max: {cpu: 500m, memory: 750Mi}
    default: {cpu: 100m, memory: 100Mi}
