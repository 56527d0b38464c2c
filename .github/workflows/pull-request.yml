# Everything that can be checked without a GPU.
name: Pull request

on: pull_request

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    runs-on: ubuntu-latest
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # the checks of ranges and upgrades read earlier releases
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: .ci/run
