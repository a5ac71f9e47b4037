#!/usr/bin/env bash
# Run the embedded engine's equality tests on ARM64, under qemu-user on a Debian machine.
#
# Debian's arm64 Python and PyPI's aarch64 wheels are unpacked into one folder, which qemu takes as
# its root. Nothing is installed on the machine. Arguments replace the choice of tests.
set -euo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
root=${ARM_ROOT:-$PWD/.bench/arm}

if ! command -v qemu-aarch64 >/dev/null; then
    echo "qemu-aarch64 is not on PATH. Install Debian's qemu-user." >&2
    exit 2
fi

if [ ! -e "$root/has-python" ]; then
    mkdir -p "$root"/apt/{lists,archives}/partial
    touch "$root/apt/status"
    apt=(apt-get --quiet --yes -o APT::Architecture=arm64 -o APT::Architectures=arm64
        -o Dir::State="$root/apt" -o Dir::State::status="$root/apt/status" -o Dir::Cache="$root/apt"
        -o Debug::NoLocking=1)
    "${apt[@]}" update
    "${apt[@]}" install --download-only --no-install-recommends python3 libstdc++6 libgomp1
    for package in "$root"/apt/archives/*.deb; do
        dpkg-deb --extract "$package" "$root"
    done
    touch "$root/has-python"
fi

if [ ! -e "$root/has-wheels" ]; then
    version=$(readlink "$root/usr/bin/python3")
    # PyPI's later builds of torch for aarch64 need several GB of CUDA libraries.
    "$python" -m pip install --quiet --no-compile --target "$root/wheels" --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 --python-version "${version#python}" \
        --no-deps torch==2.10.0
    "$python" -m pip install --quiet --no-compile --target "$root/wheels" --only-binary :all: \
        --platform manylinux_2_28_aarch64 --platform manylinux_2_27_aarch64 \
        --platform manylinux2014_aarch64 --python-version "${version#python}" \
        --constraint constraints.txt \
        backports.zstd charset-normalizer fsspec hypothesis jinja2 msgspec networkx numba psutil \
        pyarrow pytest rich scipy setuptools sympy transformers
    touch "$root/has-wheels"
fi

if [ $# = 0 ]; then
    set -- tests/engines/test_embedded_sampling.py tests/engines/test_embedded_models.py -k \
        "by_kernel or qwen3-kernels or gpt2-kernels or (as_close_to_float32 and qwen3)"
fi

# qemu shows the host's /proc/cpuinfo, so Numba is told which CPU it is: AWS Graviton2's.
PYTHONPATH="$PWD/src:$root/wheels" NUMBA_CACHE_DIR="$root/kernels" \
    NUMBA_CPU_NAME=neoverse-n1 NUMBA_CPU_FEATURES=+neon OMP_WAIT_POLICY=passive \
    qemu-aarch64 -cpu neoverse-n1 -L "$root" "$root/usr/bin/python3" -m pytest -v "$@"
