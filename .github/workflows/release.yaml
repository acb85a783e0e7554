# A tag such as v0.1.0 publishes the binaries, and pushes the image and the chart to the registry
# that the repository's variable REGISTRY names, as in HOST/OWNER. It signs in with the secret
# REGISTRY_TOKEN, or else with the workflow's own token.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  build:
    strategy:
      matrix:
        include:
          - {runner: ubuntu-22.04, arch: amd64}
          - {runner: ubuntu-22.04-arm, arch: arm64}
    # The oldest runner, as the binaries need its glibc or a later one.
    runs-on: ${{ matrix.runner }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo xtask pack parts
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: parts

  publish:
    needs: [test, build]
    runs-on: ubuntu-24.04
    permissions:
      contents: write
      packages: write
    env:
      REGISTRY: ${{ vars.REGISTRY }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v5
        with:
          path: parts
          merge-multiple: true
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - name: Sign in
        env:
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          : "${REGISTRY:?set the variable REGISTRY in the settings of the repository}"
          docker login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Push the image and the chart
        run: >-
          cargo xtask publish --tag "$GITHUB_REF_NAME" --registry "$REGISTRY" --parts parts --out out
          --downloads "$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/releases/download/$GITHUB_REF_NAME"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes out/*
