apiVersion: v2
name: podwright
description: Sets priority, topology spread and resource defaults on pods, and explains each change.
version: 0.1.0
appVersion: 0.1.0
kubeVersion: '>=1.30.0-0'
