# Builds the sdist, and from it a wheel for each Python. pyproject.toml configures cibuildwheel.
name: Wheels

on:
  workflow_dispatch:
  push:
    tags: ["v*"]

permissions:
  contents: read

jobs:
  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v6
        with:
          persist-credentials: false
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v6
        with:
          name: sdist
          path: dist/*.tar.gz

  wheels:
    needs: sdist
    runs-on: ${{ matrix.runner }}
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    steps:
      - uses: actions/download-artifact@v6
        with:
          name: sdist
      - run: pipx run cibuildwheel==4.4.0 --output-dir wheelhouse ./*.tar.gz
      - name: Check that no wheel bundles an OpenMP runtime
        run: |
          for wheel in wheelhouse/*.whl; do
            if unzip -l "$wheel" | grep -E 'lib[gi]?omp'; then exit 1; fi
          done
      - uses: actions/upload-artifact@v6
        with:
          name: wheels-${{ matrix.runner }}
          path: wheelhouse/*.whl
