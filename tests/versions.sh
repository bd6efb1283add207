#!/usr/bin/env bash
# Runs the tests in an environment of their own. Further arguments go to pytest.
#   minimum: each dependency at the lowest version that pyproject.toml allows.
#   newest:  the newest dependencies, on NEWEST_PYTHON, which the Makefile sets.
# TensorFlow fits neither. The tests that need it, or another framework, are skipped.
set -euo pipefail
kind=$1
shift
venv=$PWD/.venv-$kind
constraints=$(mktemp)
trap 'rm -f "$constraints"' EXIT

case $kind in
  minimum)
    python=$(command -v python)
    # A resolver's own "lowest" would silently move up from a bound that cannot be installed.
    python -m tests.support.requirements > "$constraints"
    ;;
  newest) python=$NEWEST_PYTHON ;;
  *) echo "unknown kind: $kind" >&2; exit 2 ;;
esac

uv venv --quiet --clear --python "$python" "$venv"
uv pip install --quiet --python "$venv/bin/python" --constraints "$constraints" --editable '.[tests]'
PATH=$venv/bin:$PATH
python -m pytest -p tests.support.without_frameworks --ignore tests/tensorflow "$@"
