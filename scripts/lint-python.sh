#!/bin/bash
# Runs ruff and mypy, from the cache, on the lab's Python.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

linters=$cache/python-linters
[ -e "$linters/bin/ruff" ] || from_pypi "$linters" ruff mypy
cd "$(dirname "$0")/.."
"$linters/bin/ruff" check --no-cache --line-length 120 crates
PYTHONPATH=$linters python3 -m mypy --strict --cache-dir "$cache/mypy" crates/lab/src/*.py
