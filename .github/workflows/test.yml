name: test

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
  tox:
    name: ${{ matrix.env }} on ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 45
    strategy:
      fail-fast: false
      matrix:
        python: ["3.11", "3.12", "3.13"]
        env: [core, opencl, mali, intel_graphics, adreno, cuda, arm_cpu, llm, c99, fpga, package]
        include:
          - { python: "3.11", env: lint }
          - { python: "3.11", env: types }
          - { python: "3.11", env: oldest }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
          cache: pip
          cache-dependency-path: |
            **/pyproject.toml
            tox.ini
      - run: make checkers
      - run: python -m pip install "tox>=4.21"
      - run: tox run -e ${{ matrix.env }}
