# Written by `make manifests` from webhook/install. Do not edit.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
- podwright.yaml
