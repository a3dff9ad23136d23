name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_call:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - name: Lint and test
        # The real kubelets need root.
        run: sudo env "PATH=$PATH" "LD_LIBRARY_PATH=$LD_LIBRARY_PATH" .ci/run

  image:
    # test-nodes builds on a base of its own. This builds on the real one, with Docker.
    runs-on: ubuntu-22.04
    timeout-minutes: 15
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Build the image and start it
        run: |
          make image IMAGE=sidestep:ci
          docker run --rm --read-only --entrypoint python sidestep:ci -c 'import sidestep.app.operator'
          docker run --rm --read-only sidestep:ci --version
