# Releases the one package that a tag names, such as native-ops-topk-v0.1.0.
name: Release

on:
  push:
    tags: ["native-*-v*"]

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
          fetch-depth: 0  # the checks of ranges and upgrades read earlier releases
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: pip install "hatch>=1.18,<2"
      - run: hatch run release:build "$GITHUB_REF_NAME"
      - run: .ci/run
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist/${{ github.ref_name }}/
          if-no-files-found: error

  github:
    needs: build
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - run: gh release create "$GITHUB_REF_NAME" dist/* --verify-tag --generate-notes
        env:
          GH_TOKEN: ${{ github.token }}
          GH_REPO: ${{ github.repository }}

  # Off until the project owns all its names on PyPI: see docs/releasing.md.
  pypi:
    needs: build
    if: vars.PUBLISH_TO_PYPI == 'true'
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: pypa/gh-action-pypi-publish@release/v1
