#!/bin/bash
# bench-history.sh PODWIRE [CONNECTIONS]: records a made-up history and measures it, alone and then beside DuckDB.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

need_duckdb
if [ -z "${PODWIRE_KEEP:-}" ]; then
  PODWIRE_KEEP=$(mktemp -d)
  trap 'rm -rf "$PODWIRE_KEEP"' EXIT
fi
# Cargo runs a benchmark in its crate's folder.
PODWIRE_KEEP=$(realpath -m "$PODWIRE_KEEP")
export PODWIRE_KEEP

cargo bench -p podwire-store --bench history -- "${@:2}"
PYTHONPATH=$duckdb python3 "$(dirname "$0")/../crates/store/benches/history/versus_duckdb.py" "$1" "$PODWIRE_KEEP"
