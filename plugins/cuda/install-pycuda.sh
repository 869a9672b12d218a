#!/bin/sh
# Builds pycuda, and installs it for the `python` on the PATH. It takes a few minutes, and needs g++ and Python's headers.
# It needs no CUDA toolkit and no driver: NVIDIA's headers come from PyPI, and the driver is found when pycuda is loaded.
set -eu
python -c "import importlib.metadata as m; m.version('pycuda')" 2>/dev/null && exit 0

work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"
python -m pip install --quiet setuptools wheel numpy
python -m pip install --quiet --no-deps --target headers "nvidia-cuda-runtime>=13,<14" "nvidia-cuda-profiler-api>=13,<14"
python -m pip download --quiet --no-deps --no-build-isolation pycuda==2026.1
tar xf pycuda-*.tar.gz
cd pycuda-*/

mkdir stub
echo 'void cuInit(void) {}' | gcc -shared -xc - -Wl,-soname,libcuda.so.1 -o stub/libcuda.so
python configure.py --cuda-root="$work/headers/nvidia/cu13" --no-cuda-enable-curand \
    --cudadrv-lib-dir="$PWD/stub" --cxxflags=-O1,-g0,-w
python -m pip install --quiet --no-build-isolation .
