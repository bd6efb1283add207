#!/usr/bin/env bash
# Installs tffs outside the checkout, from each of: wheel, sdist, git. Then runs its demo there.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

uv build --quiet --out-dir "$scratch/dist"  # The wheel is built from the sdist.
cd "$scratch"
for source in "$@"; do
  case $source in
    wheel) requirement=$(echo dist/*.whl) ;;
    sdist) requirement=$(echo dist/*.tar.gz) ;;
    git) requirement="git+file://$checkout" ;;
    *) echo "unknown source: $source" >&2; exit 2 ;;
  esac
  python -m venv "$source"
  "$source/bin/pip" install --quiet "$requirement"
  "$source/bin/python" -c 'import importlib.util as u; assert not u.find_spec("tensorflow")'
  "$source/bin/tffs" plugins > /dev/null
  "$source/bin/tffs" demo
  echo "Installed from the $source: OK"
done
