# The quick tests on each system. `.ci/run` has the whole of the checks, on Linux.
name: Quick tests

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  quick:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-latest, extras: all }
          - { os: macos-latest, extras: all }
          - { os: windows-latest, extras: "torch,onnx,sweep,web" } # coremltools has no wheel for Windows
    runs-on: ${{ matrix.os }}
    timeout-minutes: 30
    env:
      PYTHONUTF8: "1" # the tests read UTF-8 files, whatever the system's code page
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
          cache: pip
          cache-dependency-path: |
            pyproject.toml
            requirements-test.txt
      - name: Install torch without CUDA
        if: runner.os == 'Linux'
        run: python -m pip install torch --index-url https://download.pytorch.org/whl/cpu
      - name: Install greenprof
        run: python -m pip install --editable ".[${{ matrix.extras }}]" --requirement requirements-test.txt
      - name: Test
        run: python -m pytest -n auto -m "not slow and not browser and not pretrained"
