# yaml-language-server: $schema=../config.schema.json
# A first rollout: observe everywhere, and enforce only in namespaces that opt in.
apiVersion: podwright.dev/v1
kind: Config
mode: observe
overrides:
# This override must be first. It sets only `mode`, so the settings of later overrides still apply.
- namespaceSelector: {matchLabels: {podwright.dev/enforce: "true"}}
  mode: enforce
