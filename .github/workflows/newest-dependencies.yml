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
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: python -m pip install --no-cache-dir --editable ".[dev]"
      - name: List the versions
        run: python -m pip freeze --exclude-editable | sed 's/^/    /' >> "$GITHUB_STEP_SUMMARY"
      - run: python -m pytest -n auto
