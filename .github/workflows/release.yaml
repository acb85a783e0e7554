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
    env:
      ARCH: ${{ matrix.arch }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - run: rustup toolchain install 1.95 --profile minimal && rustup default 1.95
      - run: cargo xtask image
      - name: Check that the tag, the binary and the chart agree
        run: |
          test "$(target/release/aliquot --version)" = "aliquot ${GITHUB_REF_NAME#v}"
          grep -x "version: ${GITHUB_REF_NAME#v}" charts/aliquot/Chart.yaml
          grep -x "appVersion: ${GITHUB_REF_NAME#v}" charts/aliquot/Chart.yaml
      - name: Pack
        run: |
          mkdir out
          cp target/release/aliquot .
          ln -s aliquot kubectl-aliquot
          tar -czf "out/aliquot-linux-$ARCH.tar.gz" aliquot kubectl-aliquot LICENSE
          mv target/aliquot-image.tar "out/image-$ARCH.tar"
      - uses: actions/upload-artifact@v4
        with:
          name: ${{ matrix.arch }}
          path: out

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
          path: out
          merge-multiple: true
      - name: Sign in
        env:
          TOKEN: ${{ secrets.REGISTRY_TOKEN || github.token }}
        run: |
          : "${REGISTRY:?set the variable REGISTRY in the settings of the repository}"
          podman login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
          helm registry login "${REGISTRY%%/*}" --username "$GITHUB_ACTOR" --password-stdin <<<"$TOKEN"
      - name: Push the image
        run: |
          podman manifest create aliquot
          for archive in out/image-*.tar; do podman manifest add aliquot "oci-archive:$archive"; done
          podman manifest push --all aliquot "docker://$REGISTRY/aliquot:${GITHUB_REF_NAME#v}"
      - name: Push the chart
        run: |
          sed -i "s|^  repository: \"\"|  repository: $REGISTRY/aliquot|" charts/aliquot/values.yaml
          helm package charts/aliquot --destination out
          helm push out/aliquot-*.tgz "oci://$REGISTRY/charts"
      - name: Publish the release
        env:
          GH_TOKEN: ${{ github.token }}
        run: |
          (cd out && sha256sum aliquot-* >SHA256SUMS)
          gh release create "$GITHUB_REF_NAME" --verify-tag --generate-notes out/aliquot-* out/SHA256SUMS
