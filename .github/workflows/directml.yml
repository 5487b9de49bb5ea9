name: DirectML

# Hosted runners have no GPU, and onnxruntime refuses DirectML's software adapter, so this needs a Windows
# runner with a DirectX 12 GPU. Name its label in the repository variable DIRECTML_RUNNER.
on:
  workflow_dispatch:
  push:
    branches: [main]
    paths: [publisher/graph/**, publisher/networks/**, publisher/targets/**, publisher/runtime/**, .github/workflows/directml.yml]

permissions:
  contents: read

jobs:
  gate:
    name: Variants on the DirectML provider
    if: vars.DIRECTML_RUNNER != '' || github.event_name == 'workflow_dispatch'
    runs-on: ${{ vars.DIRECTML_RUNNER || 'windows-latest' }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@08c6903cd8c0fde910a37f88322edcfb5dd907a8 # v5.0.0
        with:
          persist-credentials: false
      - uses: actions/setup-python@e797f83bcb11b83ae66e0230d6156d7c80228e7c # v6.0.0
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: requirements.lock
      - run: python -m pip install --constraint requirements.lock --editable ".[dev]"
      - run: python -m pip uninstall --yes onnxruntime
      - run: python -m pip install onnxruntime-directml
      - run: python -m pytest -m slow tests/providers
        env:
          PUBLISHER_TEST_TARGETS: directml
      - name: The real SDXL VAE in fp16
        run: python -m publisher build recipes/sdxl-vae.yaml --variant fp16-directml --check full -o out
