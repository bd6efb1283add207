#!/usr/bin/env bash
# Builds one wheel for every Python that tffs supports, into the folder $1, and audits it.
# Zig's compiler can link against an older glibc than this machine has, so no container is needed.
set -euo pipefail
out=$1
glibc=2.28 # The oldest that pycurl's and cramjam's wheels run on.
machine=$(uname -m)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Debian's pyconfig.h includes a file under /usr/include, where Zig does not look for a target.
export CC="python-zig cc -target $machine-linux-gnu.$glibc -idirafter /usr/include"
# Clang inlines less than gcc by default, which slows the decoders in loops.c by a quarter.
export CFLAGS="-O3 -DNDEBUG -mllvm -inline-threshold=1000"
export LDSHARED="$CC -shared -s"
# This goes by way of an sdist, so no object file of an earlier build gets in.
uv build --quiet --out-dir "$scratch" --config-setting=--build-option=--py-limited-api=cp311

abi3audit --strict --verbose "$scratch"/*.whl
mkdir -p "$out"
rm -f "$out"/tffs-*.whl
# Nothing needs bundling: this checks the symbols' versions, and sets the tag.
auditwheel repair --only-plat --plat "manylinux_${glibc/./_}_$machine" -w "$out" "$scratch"/*.whl
