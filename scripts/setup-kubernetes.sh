#!/bin/bash
# Gives the lab the programs of Kubernetes: those on the PATH if it has them all, else conda-forge's, in the cache.
# Where nothing can install them it says what to do and succeeds, and the tests that need them are skipped.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

programs=(etcd kube-apiserver kube-controller-manager kube-scheduler kubelet kube-proxy kubectl coredns helm)
packages=(kubernetes-server=1.34 kubernetes-node=1.34 kubernetes-client=1.34 etcd coredns kubernetes-helm)
# The lab looks in the same place: see crates/lab/src/kubernetes/programs.rs.
prefix=$tools/kubernetes

# all_in SEARCH-PATH
all_in() {
  for program in "${programs[@]}"; do PATH=$1 have "$program" || return; done
}

with_micromamba() {
  have micromamba || return
  micromamba create --quiet --yes --root-prefix "$cache/conda" --prefix "$prefix" \
    --override-channels --channel conda-forge "${packages[@]}"
}

# Debian 12 and Ubuntu 24.04 have no micromamba, but pip has rattler, the conda project's own installer.
with_rattler() {
  python3 -m pip --version >/dev/null 2>&1 || return
  python3 -m pip install --quiet --disable-pip-version-check --upgrade --only-binary :all: \
    --target "$cache/rattler" py-rattler || return
  PYTHONPATH=$cache/rattler RATTLER_CACHE_DIR=$cache/conda/rattler python3 - "$prefix" "${packages[@]}" <<'PYTHON'
import asyncio, sys
import rattler

async def main(prefix: str, *packages: str) -> None:
    records = await rattler.solve(["conda-forge"], packages, virtual_packages=rattler.VirtualPackage.detect())
    await rattler.install(records, prefix, show_progress=False)

asyncio.run(main(*sys.argv[1:]))
PYTHON
}

if all_in "$prefix/bin" || all_in "$PATH"; then exit 0; fi

say "installing from conda-forge into $prefix: ${packages[*]}"
for installer in with_micromamba with_rattler; do
  if "$installer" && all_in "$prefix/bin"; then exit 0; fi
  rm -rf "$prefix"
done
say "Kubernetes could not be installed, so the tests that need it will be skipped. To run them, install micromamba" \
  "or pip (Debian's python3-pip) and try again, or put these on the PATH: ${programs[*]}"
