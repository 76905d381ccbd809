#!/bin/sh
# Builds an environment in folder $1 with Python 3.12, the newest JAX that has a CUDA plug-in, and NVIDIA's assembler.
set -eu
folder=$1

for python in "${PYTHON312:-python3.12}" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.12.*/bin/python ""; do
    "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 12))' 2>/dev/null && break
done
if [ -n "$python" ]; then
    "$python" -m venv --clear "$folder"
elif command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$(realpath -m "$folder")" --channel conda-forge python=3.12 pip
else
    echo "These tests need Python 3.12. Install it with pyenv, install micromamba, or set PYTHON312 to its path." >&2
    exit 2
fi

# No version is pinned, so this is what a user gets today. The compiler needs none of NVIDIA's large libraries.
"$folder/bin/python" -m pip install --quiet 'jax[cuda13-local]' nvidia-cuda-nvcc pytest pytest-xdist --editable .
"$folder/bin/python" -m pip list --disable-pip-version-check | grep '^jax'
