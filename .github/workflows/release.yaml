# Publishes the image and the chart to GitHub's container registry, and the wheel as an asset of a GitHub release.
name: release

on:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  test:
    uses: ./.github/workflows/test.yaml

  publish:
    needs: test
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    permissions:
      contents: write
      packages: write
    steps:
    - uses: actions/checkout@v5
      with:
        persist-credentials: false
    - name: Check that the tag is the package's version
      run: |
        version=$(python3 -c 'import tomllib; print(tomllib.load(open("pyproject.toml", "rb"))["project"]["version"])')
        if [ "$GITHUB_REF_NAME" != "v$version" ]; then
          echo "::error::tag $GITHUB_REF_NAME does not match version $version in pyproject.toml"
          exit 1
        fi
        # Image names must be lowercase.
        printf '%s\n' "VERSION=$version" "REGISTRY=ghcr.io/${GITHUB_REPOSITORY_OWNER,,}" >> "$GITHUB_ENV"
    - name: Build the wheel
      run: pipx run build --wheel --outdir "$RUNNER_TEMP/assets"
    - uses: docker/setup-qemu-action@v3
    - uses: docker/setup-buildx-action@v3
    - uses: azure/setup-helm@v4
    - name: Log in to the registry
      env:
        TOKEN: ${{ github.token }}
      run: |
        docker login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
        helm registry login ghcr.io --username "$GITHUB_ACTOR" --password-stdin <<< "$TOKEN"
    - name: Push the image
      run: |
        docker buildx build --push --platform linux/amd64,linux/arm64 --tag "$REGISTRY/podwright:$VERSION" \
          --label "org.opencontainers.image.source=$GITHUB_SERVER_URL/$GITHUB_REPOSITORY" \
          --metadata-file "$RUNNER_TEMP/image.json" .
        digest=$(jq --exit-status --raw-output '."containerimage.digest"' "$RUNNER_TEMP/image.json")
        echo "IMAGE=$REGISTRY/podwright:$VERSION@$digest" >> "$GITHUB_ENV"
    - name: Push the chart, with that image as its default
      run: |
        sed -i "s|^image: .*|image: $IMAGE|" manifests/chart/values.yaml
        helm package manifests/chart --destination "$RUNNER_TEMP/assets"
        helm push "$RUNNER_TEMP/assets/podwright-$VERSION.tgz" "oci://$REGISTRY/charts"
    - name: Create the GitHub release
      env:
        GH_TOKEN: ${{ github.token }}
      run: |
        gh release create "$GITHUB_REF_NAME" --verify-tag --notes "Image: \`$IMAGE\`" "$RUNNER_TEMP"/assets/*
