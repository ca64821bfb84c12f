# Checked with actionlint. It has not yet run on GitHub.
name: macOS

on: [push, pull_request]

permissions:
  contents: read

jobs:
  test:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make test
      - run: .venv/bin/mlx_hyds doctor
        if: ${{ !cancelled() }}
