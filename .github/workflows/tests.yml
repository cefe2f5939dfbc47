name: tests

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  portable:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-latest, macos-latest, windows-latest]
    runs-on: ${{ matrix.os }}
    timeout-minutes: 45
    defaults:
      run:
        shell: bash
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: constraints.txt
      # Users install into a venv, where Windows starts Python through a launcher.
      - name: Make an environment
        run: |
          python -m venv .venv
          python -c "import sysconfig as s, os; print(s.get_path('scripts', 'venv', {'base': os.path.abspath('.venv')}))" >> "$GITHUB_PATH"
      - name: Install
        run: python -m pip install -c constraints.txt -e ".[onnxruntime,openvino,torch,dev]"
      - name: List the runtimes and devices
        run: ulpine doctor --only devices
      - name: Test
        run: pytest -n 2 @tests/portable.txt
