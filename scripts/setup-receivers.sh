#!/bin/bash
# Gives the lab real receivers for the exporters, in the cache: Debian's Prometheus and nfdump, and from PyPI the
# OTLP collector Rotel and ClickHouse's own engine, chdb. DuckDB reads the history's files, and conda-forge's
# SeaweedFS is the S3 server. With PODWIRE_FULL, also Debian's old ClickHouse server.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

# The lab looks in the same place: see crates/lab/src/receivers.rs.
prefix=$tools/receivers

# from_apt PROGRAM PACKAGE
from_apt() {
  [ ! -e "$prefix/$1" ] || return 0
  have apt-get && refresh_package_lists
  if ! have apt-get || ! lacking=$(not_installed "$2"); then
    say "apt cannot fetch $2, so the tests that need it will be skipped"
    return
  fi
  mapfile -t libraries < <(grep -E '^(lib|clickhouse-common)' <<<"$lacking" | grep -v '^libjs')
  unpack "$prefix" "$2" "${libraries[@]}"
}

from_apt usr/bin/promtool prometheus
# Later releases of Debian and Ubuntu have it in a package of its own.
from_apt usr/bin/promtool promtool
from_apt usr/bin/nfdump nfdump
[ -z "${PODWIRE_FULL:-}" ] || from_apt usr/sbin/clickhouse-server clickhouse-server
# The engine needs neither pandas nor pyarrow for SQL, and they would double its size.
[ -e "$prefix/python/chdb" ] || from_pypi "$prefix/python" --no-deps chdb-core==26.9.0 rotel==0.0.1a15 ||
  say "pip cannot fetch chdb-core and rotel, so the tests that need them will be skipped"
need_duckdb || say "pip cannot fetch DuckDB, so the test that needs it will be skipped"

[ -e "$prefix/seaweedfs/bin/weed" ] || from_conda "$prefix/seaweedfs" seaweedfs=4.18 ||
  say "SeaweedFS could not be installed, so the tests that need an S3 server will be skipped"

# Rotel links to Python's library, which Debian's python3 does without.
if [ -e "$prefix/python/rotel" ] && have apt-get; then
  library=$(ldd "$prefix/python/rotel/rotel-agent" | sed -n 's/^\s*\(libpython3\.[0-9]*\).*not found$/\1/p')
  [ -z "$library" ] || install_packages "$library"
fi
