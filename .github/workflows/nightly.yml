# Publishes what has changed in the recipes of registry.yaml. docs/nightly.md has the set-up.
name: Nightly

on:
  schedule:
    - cron: "17 2 * * *"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: nightly
  cancel-in-progress: false

defaults:
  run:
    shell: bash

env:
  DESTINATION: ${{ vars.PUBLISH_TO }}
  PUBLISHER_SIGSTORE: ${{ vars.PUBLISH_SIGSTORE }}
  PUBLISHER_CACHE: ~/publisher-cache

jobs:
  plan:
    if: vars.PUBLISH_TO != ''
    runs-on: ubuntu-latest
    timeout-minutes: 30
    outputs:
      builds: ${{ steps.plan.outputs.builds }}
      overviews: ${{ steps.plan.outputs.overviews }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      # The build extra although nothing is built: its versions are part of each build key.
      - uses: ./.github/actions/install
        with:
          extras: "[build,openvino,sign]"
      - id: plan
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RUNNER_PER: ${{ vars.PUBLISH_RUNNER_PER || 'variant' }}
        run: publisher plan --to "$DESTINATION" --matrix "$RUNNER_PER" >> "$GITHUB_OUTPUT"

  publish:
    name: ${{ matrix.job.model }}:${{ matrix.job.variant }}
    needs: plan
    if: needs.plan.outputs.builds != '[]'
    runs-on: ubuntu-latest
    timeout-minutes: 330
    permissions:
      contents: read
      id-token: write  # Trusted publishing and Sigstore
    strategy:
      fail-fast: false
      max-parallel: 6  # Keeps within the Hub's limits on requests and commits.
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.builds) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - name: Make room for SDXL's source and one variant
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - uses: ./.github/actions/install
        with:
          extras: "[build,openvino,sign]"
      - uses: actions/cache@v4
        with:
          path: ~/publisher-cache/templates
          key: templates-${{ matrix.job.model }}-${{ matrix.job.variant }}-${{ hashFiles('requirements.lock', 'publisher/**/*.py', matrix.job.recipe) }}
          restore-keys: templates-${{ matrix.job.model }}-${{ matrix.job.variant }}-
      - env:
          RECIPE: ${{ matrix.job.recipe }}
          VARIANT: ${{ matrix.job.variant }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HF_OIDC_RESOURCE: ${{ vars.PUBLISH_TRUSTED == 'true' && matrix.job.repository || '' }}
        run: publisher publish --to "$DESTINATION" --variant "$VARIANT" --no-overview --free-disk -- "$RECIPE"

  # A job for each model, because a trusted publisher's token covers one repository.
  overview:
    name: ${{ matrix.job.model }} overview
    needs: [plan, publish]
    if: ${{ !cancelled() && needs.plan.result == 'success' && needs.plan.outputs.overviews != '[]' }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    permissions:
      contents: read
      id-token: write  # Trusted publishing
    strategy:
      fail-fast: false
      max-parallel: 6
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.overviews) }}
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
      - env:
          RECIPE: ${{ matrix.job.recipe }}
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          HF_OIDC_RESOURCE: ${{ vars.PUBLISH_TRUSTED == 'true' && matrix.job.repository || '' }}
        run: publisher overview --to "$DESTINATION" -- "$RECIPE"

  summary:
    needs: [plan, publish, overview]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: ubuntu-latest
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: ./.github/actions/install
        with:
          extras: "[build,openvino,sign]"
      - env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: publisher plan --to "$DESTINATION" --markdown >> "$GITHUB_STEP_SUMMARY"
