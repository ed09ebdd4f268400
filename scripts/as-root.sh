#!/bin/bash
# Cargo's runner: the build is the user's, and only the finished program runs as root.
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

export PODWIRE_LAB_TOOLS=$tools PODWIRE_LAB_PATH=$PATH
[ "$(id -u)" != 0 ] || exec "$@"
have sudo || die "the lab needs root, and there is no sudo: run this as root"
keep=$(compgen -e | grep -E '^(CI|KONNECTIVITY|NO_COLOR|PLATFORMS|CARGO_(MANIFEST|TARGET)_DIR|(PODWIRE|PROPTEST|RUST)_.*)$' | paste -sd,)
exec sudo --preserve-env="$keep" "$@"
