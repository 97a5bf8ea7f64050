# Written by `make manifests` from webhook/install. Do not edit.
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: podwright-self-signed
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  selfSigned: {}
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: podwright-ca
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  isCA: true
  commonName: Podwright CA
  secretName: podwright-ca
  duration: 87600h0m0s
  privateKey:
    algorithm: ECDSA
    size: 256
    rotationPolicy: Never
  issuerRef:
    kind: Issuer
    name: podwright-self-signed
---
apiVersion: cert-manager.io/v1
kind: Issuer
metadata:
  name: podwright-ca
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  ca:
    secretName: podwright-ca
---
apiVersion: cert-manager.io/v1
kind: Certificate
metadata:
  name: podwright-serving
  namespace: podwright
  labels:
    app.kubernetes.io/name: podwright
spec:
  dnsNames:
  - podwright.podwright.svc
  secretName: podwright-serving
  usages:
  - digital signature
  - server auth
  privateKey:
    algorithm: ECDSA
    size: 256
    rotationPolicy: Always
  issuerRef:
    kind: Issuer
    name: podwright-ca
