#!/bin/bash
# Runs fuzz targets under libFuzzer, two at a time, for FUZZ_SECONDS each (default: 600).
#
#   scripts/fuzz.sh [netlink] [ident] [times] [connect] [headers] [packets] [cni] [policies] [hello] [complaint]
set -euo pipefail

# Cargo calls this script in place of rustc for our own crates, so the dependencies need no second build.
if [ -n "${FUZZ_IS_BUILDING:-}" ]; then
  flags=(--cfg fuzzing --cap-lints allow)
  case ${CARGO_CRATE_NAME:-} in
    podwire | podwire_cni | podwire_flows | podwire_ident | podwire_insight | podwire_kernel | podwire_model | podwire_report | podwire_tunnel)
      flags+=(-Copt-level=1 -Cdebug-assertions -Cpasses=sancov-module "-Cllvm-args=-sanitizer-coverage-level=4")
      for option in inline-8bit-counters pc-table trace-compares; do
        flags+=("-Cllvm-args=-sanitizer-coverage-$option")
      done
      ;;
  esac
  exec "$@" "${flags[@]}"
fi

cd "$(dirname "$0")/.."
[ $# -gt 0 ] || set -- netlink ident times connect headers packets cni policies hello complaint
target=${CARGO_TARGET_DIR:-$PWD/target}
export FUZZ_FOLDER=$target/fuzz FUZZ_SECONDS=${FUZZ_SECONDS:-600}

FUZZ_IS_BUILDING=1 RUSTC_WORKSPACE_WRAPPER=$PWD/scripts/fuzz.sh \
  cargo build --workspace --bin podwire --features podwire/fuzz
mkdir -p "$FUZZ_FOLDER"
# Cargo puts the ordinary binary back at its next build.
mv "$target/debug/podwire" "$FUZZ_FOLDER/fuzzer"

run() {
  mkdir -p "$FUZZ_FOLDER/$1/corpus" && cd "$FUZZ_FOLDER/$1" || return
  if FUZZ_TARGET=$1 ../fuzzer -max_total_time="$FUZZ_SECONDS" -timeout=10 -max_len=70000 corpus 2>log; then
    echo "$1: nothing found; $(tail -n1 log)"
  else
    echo "$1: FAILED; the input and the log are in $PWD"
    return 1
  fi
}
export -f run
# shellcheck disable=SC2016 # The inner shell expands it.
printf '%s\n' "$@" | xargs -P2 -I{} bash -c 'run "$1"' - {}
