# Builds manylinux wheels for every card, and publishes them to PyPI when a version is tagged.
name: wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

jobs:
  build:
    runs-on: ubuntu-latest
    container: quay.io/pypa/manylinux_2_28_x86_64
    strategy:
      matrix:
        python: [cp310-cp310, cp311-cp311, cp312-cp312] # the last serves later Pythons too
    env:
      ANYMASK_CUDA: "ON"
    steps:
      - uses: actions/checkout@v4
      - name: Install the CUDA toolkit
        run: |
          dnf config-manager --add-repo https://developer.download.nvidia.com/compute/cuda/repos/rhel8/x86_64/cuda-rhel8.repo
          dnf install -y cuda-nvcc-12-9 cuda-cudart-devel-12-9 cuda-cccl-12-9
          echo /usr/local/cuda-12.9/bin >> "$GITHUB_PATH"
      - name: Build
        run: |
          /opt/python/${{ matrix.python }}/bin/python -m build --outdir built
          auditwheel repair --wheel-dir dist built/*.whl
          cp built/*.tar.gz dist
      - uses: actions/upload-artifact@v4
        with:
          name: dist-${{ matrix.python }}
          path: dist

  publish:
    if: github.ref_type == 'tag'
    needs: build
    runs-on: ubuntu-latest
    environment: pypi
    permissions:
      id-token: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          path: dist
          merge-multiple: true
      - uses: pypa/gh-action-pypi-publish@release/v1
