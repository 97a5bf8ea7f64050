- id: podwright-check
  name: podwright check
  description: Fails on a manifest whose pods admission would refuse.
  entry: podwright check --quiet --skip-other-files
  language: python
  types: [yaml]
  # Shows warnings too, such as the one that a patch or a template was not checked.
  verbose: true
  # One run sees all changed files, so a LimitRange in one counts for a workload in another.
  require_serial: true
