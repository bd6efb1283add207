#!/usr/bin/env bash
# Installs tffs outside the checkout, from each of: wheel, clone, sdist, git. Then tries it there.
# `make test-install` runs this, after it has built the wheel and set NEWEST_PYTHON.
set -euo pipefail
checkout=$PWD
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"

# The argument names an environment. Nothing else is on PATH, so neither is a compiler.
run_demo() {
  local bin=$scratch/$1/bin
  "$bin/python" -c 'import importlib.util as u; assert not u.find_spec("tensorflow")'
  PATH=$bin tffs plugins > /dev/null
  PATH=$bin tffs demo > /dev/null
  echo "Installed and ran the demo: $1, $("$bin/python" --version)"
}

# Arguments: a name for the environment, its Python, and what to pass to the installer.
install_and_run_demo() {
  uv venv --quiet --python "$2" "$1"
  uv pip install --quiet --python "$1/bin/python" "${@:3}"
  run_demo "$1"
}

# Arguments: a Python, and those for pytest. This copy of the tests has no source beside it.
test_wheel() {
  local python=$1
  (cd suite && "$python" -m pytest --quiet -rfE -p no:cacheprovider "${@:2}")
}

try_wheel() {
  local wheel name
  wheel=$(echo "$checkout"/dist/tffs-*manylinux*.whl)
  # The project is developed on its oldest Python. --no-build: no dependency may need a compiler.
  install_and_run_demo oldest "$(command -v python)" --no-build "$wheel"
  install_and_run_demo newest "$NEWEST_PYTHON" --no-build "$wheel"

  mkdir suite
  cp -r "$checkout"/{tests,examples,pyproject.toml} suite
  # S3 goes through the C callbacks, and the example plugin through the C host.
  for name in oldest newest; do
    uv pip install --quiet --python "$name/bin/python" pytest pytest-timeout
    test_wheel "$scratch/$name/bin/python" tests/native/test_example.py \
      tests/plugins/s3/test_checkpoint_requests.py -k 'not both_hosts'
  done
  # The bridge needs TensorFlow, so here the wheel shadows the development install.
  uv pip install --quiet --python "$(command -v python)" --no-deps --target shadow "$wheel"
  local -x PYTHONPATH=$scratch/shadow
  python -c 'import tffs.tensorflow._bridge as b; assert "/shadow/" in b.__file__, b.__file__'
  test_wheel python tests/tensorflow/test_tensorflow.py \
    tests/native/test_example.py -k 'test_tensorflow.py or both_hosts'
}

for source in "$@"; do
  case $source in
    wheel) try_wheel ;;
    clone) # As the README says.
      git clone --quiet "$checkout" source
      python -m venv clone
      (cd source && ../clone/bin/pip install --quiet --no-compile .)
      run_demo clone
      ;;
    sdist)
      uv build --quiet --sdist --out-dir dist "$checkout"
      install_and_run_demo sdist "$(command -v python)" dist/*.tar.gz
      ;;
    git) install_and_run_demo git "$(command -v python)" "git+file://$checkout" ;;
    *) echo "unknown source: $source" >&2; exit 2 ;;
  esac
done
