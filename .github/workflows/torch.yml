# A workflow of its own, so that publishing, which follows Test, never waits for a new release of torch.
name: Torch

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: torch-${{ github.ref }}
  cancel-in-progress: true

jobs:
  torch:
    runs-on: ubuntu-latest
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix:
        torch: [oldest, newest]
    steps:
      - uses: actions/checkout@v7
        with:
          persist-credentials: false
      - uses: actions/setup-python@v7
        with:
          python-version: "3.11"
          cache: pip
      - name: Run the quick tests on the ${{ matrix.torch }} torch
        env:
          TORCH: ${{ matrix.torch }}
          TORCH_INDEX: https://download.pytorch.org/whl/cpu
        run: make "check-torch-$TORCH"
