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

  # The machine code that depends on this package: see docs/releasing.md.
  prebuilt:
    runs-on: ubuntu-latest
    container: almalinux:8  # its C library is as old as the one that torch's wheels need
    timeout-minutes: 240
    env:
      UV_NO_CACHE: "1"  # or eight releases of torch would fill the disk
    steps:
      - run: dnf install --assumeyes git gcc-toolset-13-gcc-c++ python3.11-pip
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - run: python3.11 -m pip install "hatch>=1.18,<2"
      - shell: bash
        run: |
          source /opt/rh/gcc-toolset-13/enable
          package=${GITHUB_REF_NAME%-v*} arches=(sm_80 sm_86 sm_90 sm_100 sm_120)
          mkdir assets
          case $package in
            native-flydsl) exit ;;
            native-ops-*) hatch run prebuilt:build "${arches[@]}" --only "$package" ;;
            *) hatch run prebuilt:build "${arches[@]}" ;;
          esac
          for arch in "${arches[@]}"; do
            if [[ $package == native-ops ]]; then
              tar -C dist -cf "assets/native-ops-$arch.tar" "$arch"
            else
              cp "dist/$arch"/*manylinux*.whl assets
            fi
          done
      - uses: actions/upload-artifact@v4
        with:
          name: prebuilt
          path: assets/
          if-no-files-found: ignore

  github:
    needs: [build, prebuilt]
    runs-on: ubuntu-latest
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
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
