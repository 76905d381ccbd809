#!/bin/sh
# Builds the Poplar SDK's Python environment in folder $1, with stock TensorFlow and Keras in place of Graphcore's.
set -eu
folder=$1

for python in "${PYTHON38:-python3.8}" "${PYENV_ROOT:-$HOME/.pyenv}"/versions/3.8.*/bin/python ""; do
    "$python" -c 'import sys; sys.exit(sys.version_info[:2] != (3, 8))' 2>/dev/null && break
done
if [ -n "$python" ]; then
    "$python" -m venv --clear "$folder"
elif command -v micromamba >/dev/null; then
    micromamba create --yes --quiet --prefix "$(realpath -m "$folder")" --channel conda-forge python=3.8 pip
else
    echo "The IPU tests need Python 3.8. Install it with pyenv, install micromamba, or set PYTHON38 to its path." >&2
    exit 2
fi

pip="$folder/bin/python -m pip"
$pip install --quiet --upgrade pip
$pip install --quiet tensorflow==2.6.3 keras==2.6.0
before=$($pip freeze | grep -iE '^(tensorflow|keras)==')
$pip install --quiet --no-warn-conflicts -r requirements-ipu.txt .  # the command of docs/ipu.md
[ "$before" = "$($pip freeze | grep -iE '^(tensorflow|keras)==')" ] || { echo "TensorFlow or Keras was replaced." >&2; exit 1; }
$pip install --quiet --no-warn-conflicts pytest==8.3.5 pytest-xdist==3.6.1
