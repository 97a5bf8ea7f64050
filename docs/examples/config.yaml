apiVersion: podwright.dev/v1
kind: Config
priority:
  default: standard
