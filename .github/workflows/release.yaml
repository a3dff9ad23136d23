name: Release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  files:
    # First, since it refuses a tag that is not the version or has no entry in the changelog.
    runs-on: ubuntu-22.04
    timeout-minutes: 15
    outputs:
      repository: ${{ steps.files.outputs.repository }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - id: files
        run: |
          export TAG="$GITHUB_REF_NAME" REPOSITORY="ghcr.io/${GITHUB_REPOSITORY,,}"
          SOURCE="$GITHUB_SERVER_URL/$GITHUB_REPOSITORY/blob/$TAG" make release-files
          echo "repository=$REPOSITORY" >>"$GITHUB_OUTPUT"
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist

  test:
    needs: files
    uses: ./.github/workflows/ci.yaml

  publish:
    needs: [files, test]
    runs-on: ubuntu-22.04
    timeout-minutes: 45
    permissions:
      contents: write
      packages: write
    env:
      REPOSITORY: ${{ needs.files.outputs.repository }}
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/download-artifact@v4
        with:
          name: dist
          path: dist
      - uses: docker/setup-qemu-action@v3
      - uses: docker/setup-buildx-action@v3
      # Helm reads this login too.
      - uses: docker/login-action@v3
        with:
          registry: ghcr.io
          username: ${{ github.actor }}
          password: ${{ secrets.GITHUB_TOKEN }}
      - name: Publish the image
        run: >-
          make image BUILDER="docker buildx" BUILD_FLAGS="--platform=linux/amd64,linux/arm64 --push
          --label=org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY"
      - name: Publish the chart
        run: helm push dist/sidestep-*.tgz "oci://$REPOSITORY/charts"
      - name: Publish the files and the notes
        env:
          GH_TOKEN: ${{ secrets.GITHUB_TOKEN }}
        run: >-
          gh release create "$GITHUB_REF_NAME" --verify-tag --title "$GITHUB_REF_NAME" --notes-file dist/notes.md
          dist/install.yaml dist/sidestep-*.tgz dist/sidestep-*.whl
