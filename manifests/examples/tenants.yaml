# yaml-language-server: $schema=../config.schema.json
# Teams share a cluster with zones and racks. The PriorityClasses must exist.
apiVersion: podwright.dev/v1
kind: Config
infrastructureNamespaces: [monitoring]
priority:
  default: standard
  allowed: [standard, batch]
spread:
  levels:
  - topologyKey: topology.kubernetes.io/zone
  - topologyKey: example.com/rack
limits:
  defaults: {requests: {cpu: 100m, memory: 128Mi}}
overrides:
- namespaces: [shop]
  priority: {default: business-high, allowed: [business-high, batch]}
