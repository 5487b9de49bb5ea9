# Tells of a release that breaks us before the lock file, or a user, reaches it.
name: Newest dependencies

on:
  schedule:
    - cron: "43 4 * * 1"
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: newest-dependencies

jobs:
  test:
    runs-on: ubuntu-latest
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.13"
      - run: python -m pip install uv
      - run: uv pip install --system --torch-backend cpu --editable ".[dev]"
      - name: List the versions
        run: python -m pip freeze --exclude-editable | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
      - run: python -m pytest -n auto
