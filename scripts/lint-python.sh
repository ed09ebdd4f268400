#!/bin/bash
# Runs ruff and mypy, from the cache, on the lab's and the benchmarks' Python.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

linters=$cache/python-linters
[ -e "$linters/bin/ruff" ] || from_pypi "$linters" ruff mypy
need_duckdb
cd "$(dirname "$0")/.."
"$linters/bin/ruff" check --no-cache --line-length 120 crates
PYTHONPATH=$linters:$duckdb python3 -m mypy --strict --cache-dir "$cache/mypy" crates/lab/src/*.py \
  crates/store/benches/history/*.py
