# Publishes what has changed in the recipes of registry.yaml. Written by `publisher init --nightly`.
# It needs the secret HF_TOKEN and the repository variable PUBLISH_TO, such as hf://acme.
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
  # The git repository that publisher is installed from. To upgrade, change the commit.
  PUBLISHER_SOURCE: ${{ github.workspace }}
  PUBLISHER_COMMIT: HEAD
  # Jobs that only plan need them too: the tools' versions are part of each build key.
  EXTRAS: "[build,openvino,sign]"
  DESTINATION: ${{ vars.PUBLISH_TO }}
  PUBLISHER_SIGSTORE: ${{ vars.PUBLISH_SIGSTORE }}

jobs:
  plan:
    # The other jobs need this one, so only the default branch publishes. A schedule runs no other.
    if: >-
      vars.PUBLISH_TO != '' && (github.event_name == 'schedule' ||
      github.ref == format('refs/heads/{0}', github.event.repository.default_branch))
    runs-on: &runner ${{ vars.PUBLISH_RUNNER || 'ubuntu-latest' }}
    timeout-minutes: 30
    outputs:
      builds: ${{ steps.plan.outputs.builds }}
      overviews: ${{ steps.plan.outputs.overviews }}
    steps:
      - &checkout
        uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - &python
        uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.11"
      - &install
        name: Install publisher, with its tested versions and torch for the CPU
        working-directory: ${{ runner.temp }}
        run: |
          git init --quiet publisher && cd publisher
          git fetch --quiet --depth 1 -- "${PUBLISHER_SOURCE:?}" "${PUBLISHER_COMMIT:?}"
          git checkout --quiet FETCH_HEAD
          python -m venv .venv
          .venv/bin/pip install --quiet uv==0.14.0
          .venv/bin/uv pip install --quiet --no-cache --torch-backend cpu -c requirements.lock ".$EXTRAS"
          echo "$PWD/.venv/bin" >> "$GITHUB_PATH"
      - id: plan
        env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
          RUNNER_PER: ${{ vars.PUBLISH_RUNNER_PER || 'variant' }}
        run: publisher plan --to "$DESTINATION" --matrix "$RUNNER_PER" >> "$GITHUB_OUTPUT"

  publish:
    name: ${{ matrix.job.model }}:${{ matrix.job.variant }}
    needs: plan
    if: needs.plan.outputs.builds != '[]'
    runs-on: *runner
    timeout-minutes: 330
    permissions: &identity
      contents: read
      id-token: write # Trusted publishing and Sigstore
    strategy:
      fail-fast: false
      max-parallel: 6 # Keeps within the Hub's limits on requests and commits.
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.builds) }}
    steps:
      - *checkout
      - name: Make room on a runner that GitHub throws away
        if: runner.environment == 'github-hosted'
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet /usr/local/.ghcup /opt/hostedtoolcache/CodeQL
      - *python
      - *install
      - env: &job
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
    runs-on: *runner
    timeout-minutes: 30
    permissions: *identity
    env:
      EXTRAS: ""
    strategy:
      fail-fast: false
      max-parallel: 6
      matrix:
        job: ${{ fromJSON(needs.plan.outputs.overviews) }}
    steps:
      - *checkout
      - *python
      - *install
      - env: *job
        run: publisher overview --to "$DESTINATION" -- "$RECIPE"

  summary:
    needs: [plan, publish, overview]
    if: ${{ !cancelled() && needs.plan.result == 'success' }}
    runs-on: *runner
    timeout-minutes: 30
    steps:
      - *checkout
      - *python
      - *install
      - env:
          HF_TOKEN: ${{ secrets.HF_TOKEN }}
        run: publisher plan --to "$DESTINATION" --markdown >> "$GITHUB_STEP_SUMMARY"
