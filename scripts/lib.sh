# shellcheck shell=bash
# Shared by the scripts in this folder. Sourcing it changes nothing.

cache=${XDG_CACHE_HOME:-~/.cache}/podwire
# The lab looks in the same place: see crates/lab/src/tools.rs.
# shellcheck disable=SC2034 # for the scripts that source this
tools=${PODWIRE_LAB_TOOLS:-$cache/tools}
PATH=$PATH:/usr/sbin:/sbin

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }
have() { command -v "$1" >/dev/null; }

as_root() {
  if [ "$(id -u)" = 0 ]; then
    "$@"
  else
    have sudo || die "this needs root, and there is no sudo: $*"
    sudo "$@"
  fi
}

refresh_package_lists() {
  [ -z "${package_lists_fresh:-}" ] || return 0
  as_root apt-get update -qq || say "some package lists could not be refreshed; trying those at hand"
  package_lists_fresh=1
}

install_packages() {
  say "installing: $*"
  refresh_package_lists
  # Ubuntu's needrestart would restart services after the install.
  as_root env DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 \
    apt-get install -y -qq --no-install-recommends --no-remove "$@"
}

# not_installed PACKAGE...: those of them, and of what they need, that the machine has in no version.
not_installed() {
  apt-get install --simulate --no-install-recommends "$@" | awk '$1 == "Inst" && $3 !~ /^\[/ { print $2 }'
}

# unpack FOLDER PACKAGE...: the packages' files, without running any of their install scripts.
unpack() (
  folder=$1
  shift
  say "unpacking into $folder (not installing): $*"
  mkdir -p "$folder"
  work=$(mktemp -d)
  trap 'rm -rf "$work"' EXIT
  # As root, apt downloads as a user of its own, who must be able to write here.
  [ "$(id -u)" != 0 ] || chown _apt "$work"
  cd "$work" || exit
  apt-get download -qq "$@" || die "could not download $*"
  for deb in ./*.deb; do
    dpkg -x "$deb" "$folder" || die "could not unpack $deb"
  done
)

# from_pypi FOLDER ARGUMENT...: packages into a folder of their own, with no build scripts.
from_pypi() {
  if ! python3 -m pip --version >/dev/null 2>&1 && have apt-get; then
    install_packages python3-pip
  fi
  say "installing into $1: ${*:2}"
  python3 -m pip install --quiet --disable-pip-version-check --upgrade --only-binary :all: --target "$@"
}

# The peer of `make bench-history`, and an outside reader of the history's files. The lab looks in the same place.
duckdb=$tools/receivers/python
need_duckdb() {
  [ -e "$duckdb/duckdb" ] || from_pypi "$duckdb" duckdb
}

# from_conda FOLDER PACKAGE...: conda-forge's packages into a folder of their own. A failure leaves no folder.
from_conda() {
  say "installing from conda-forge into $1: ${*:2}"
  local installer
  for installer in with_micromamba with_rattler; do
    if ("$installer" "$@"); then return; fi
    rm -rf "$1"
  done
  return 1
}

with_micromamba() {
  have micromamba || return
  micromamba create --quiet --yes --root-prefix "$cache/conda" --prefix "$1" \
    --override-channels --channel conda-forge "${@:2}"
}

# Debian 12 and Ubuntu 24.04 have no micromamba, but pip has rattler, the conda project's own installer.
with_rattler() {
  from_pypi "$cache/rattler" py-rattler || return
  PYTHONPATH=$cache/rattler RATTLER_CACHE_DIR=$cache/conda/rattler python3 - "$@" <<'PYTHON'
import asyncio, sys
import rattler

async def main(prefix: str, *packages: str) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
PYTHON
}

# version_of BINARY
version_of() { "$1" --version | cut -d' ' -f2; }

# This machine's, as Debian and OCI both call it.
architecture() { uname -m | sed 's/^x86_64$/amd64/; s/^aarch64$/arm64/'; }
