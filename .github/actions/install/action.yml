name: Install publisher
description: Installs the checkout with the versions in requirements.lock, so that every job has the same build keys.

inputs:
  extras:
    description: Such as [build,sign]; empty for the base install.
    default: ""

runs:
  using: composite
  steps:
    - uses: actions/setup-python@v6
      with:
        python-version: "3.11"
    - shell: bash
      env:
        EXTRAS: ${{ inputs.extras }}
      run: python -m pip install --quiet --no-cache-dir --constraint requirements.lock ".$EXTRAS"
