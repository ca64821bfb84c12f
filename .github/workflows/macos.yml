# Checked with actionlint. It has not yet run on GitHub.
name: macOS

on: [push, pull_request]

permissions:
  contents: read

jobs:
  # Apple's compiler needs no GPU. MLX asks it for Metal 3.1 on macOS 14, 3.2 on 15 and 4.0 on 26.
  compile:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: macos-15, metal: "3.1", folders: metal3 }
          - { os: macos-15, metal: "3.2", folders: metal3 }
          - { os: macos-26, metal: "4.0", folders: metal3 metal4 }
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: xcrun metal --version || xcodebuild -downloadComponent MetalToolchain
      - run: make .venv/.tests
      - run: .venv/bin/python -m devtools.kernel_sources build/kernels
      - name: Compile every kernel
        shell: bash
        working-directory: build/kernels
        run: |
          headers=$(echo "$GITHUB_WORKSPACE"/.venv/lib/*/site-packages/mlx/include)
          find ${{ matrix.folders }} -name '*.metal' -print0 | xargs -0 -n 1 -P 3 \
            xcrun metal -std=metal${{ matrix.metal }} -fno-fast-math -I "$headers" -o /dev/null -c

  # Where the runner's virtual GPU cannot run our kernels, their tests skip, and so does `doctor`.
  test:
    runs-on: macos-15
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: make .venv/.tests
      - id: gpu
        run: |
          code='from devtools.metalsim.probe import runs_kernels; print(f"able={runs_kernels()}")'
          .venv/bin/python -c "$code" | tee -a "$GITHUB_OUTPUT"
      - run: make test
      - run: .venv/bin/mlx_hyds doctor
        if: ${{ !cancelled() && steps.gpu.outputs.able == 'True' }}
