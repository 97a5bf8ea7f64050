name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

jobs:
  control-plane:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        kubernetes: ["1.30", "1.34"]
    env:
      KUBERNETES: ${{ matrix.kubernetes }}
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - uses: actions/cache@v4
      with:
        path: ~/.cache/podwright
        key: binaries-${{ matrix.kubernetes }}-${{ hashFiles('webhook/sandbox/binaries.py', 'tests/support/tools.py') }}
    - run: .ci/run

  kind:
    name: kind (${{ matrix.node.version }})
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        # Each release of kind has its own node images, so change these together with its version below.
        node:
        - {version: v1.35.8, sha256: 07b2536e30b803ed61d1677a79df6115f798ce64c80f9e22f6ed45afd09323c0}
        - {version: v1.36.4, sha256: 099e049362a1526b2db71494e1947aae99bd16290d7c895f2b7ea312e3cbfaed}
        - {version: v1.37.0, sha256: a1ed56cfb0e7b93589bdf97c8cd566405a265939e3620fc4f5de89adff580ae5}
    env:
      KIND_NODE_IMAGE: kindest/node:${{ matrix.node.version }}@sha256:${{ matrix.node.sha256 }}
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
        # The upgrade test builds an earlier release from the history.
        fetch-depth: 0
    - uses: helm/kind-action@v1
      with:
        install_only: true
        version: v0.33.0
        kubectl_version: ${{ matrix.node.version }}
    - run: make test-kind
