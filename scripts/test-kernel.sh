#!/bin/bash
# Runs a test binary on another x86-64 kernel, in a throw-away virtual machine with no network device.
# It sees this machine's files, and its writes stay in its memory. `make test-kernel` uses this as cargo's runner.
#
#   scripts/test-kernel.sh BINARY [ARGUMENT]...
#
#   KERNEL_SERIES    which of Debian 12's kernels: 6.1 (the default) or 6.12
#   KERNEL_PACKAGE   apt packages or .deb files that hold another kernel and its modules
#   KERNEL_TIMEOUT   seconds (default: 1800)
set -euo pipefail
scripts=$(dirname "$(realpath "$0")")
# shellcheck source=scripts/lib.sh
. "$scripts/lib.sh"

[ $# -gt 0 ] || die "name a test binary, and then its arguments"
[ -x "$1" ] || die "$1 is not a program"
[ "$(uname -m)" = x86_64 ] || die "the virtual machine runs this machine's programs, which must be x86-64"
"$scripts/setup.sh" lab vm

series=${KERNEL_SERIES:-6.1}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

default_package() {
  apt-cache search --names-only "^linux-image-${series/./\\.}\.[0-9]+(-[0-9]+|\+deb12)-amd64\$" | cut -d' ' -f1 | sort -V | tail -1
}

# Sets $kernel, a folder with boot/ and lib/modules/, and $release.
fetch_kernel() {
  local packages package
  read -ra packages <<<"${KERNEL_PACKAGE:-$(default_package)}"
  [ ${#packages[@]} -gt 0 ] || die "apt does not offer Debian 12's Linux $series: set KERNEL_PACKAGE to a package or a .deb"
  kernel=$cache/kernels/${packages[0]##*/}
  if [ ! -e "$kernel/complete" ]; then
    mkdir -p "$kernel"
    for package in "${packages[@]}"; do
      if [[ $package = *.deb ]]; then dpkg -x "$package" "$kernel"; else unpack "$kernel" "$package"; fi
    done
    [ -e "$kernel/lib" ] || ln -s usr/lib "$kernel/lib"
  fi
  local images=("$kernel"/boot/vmlinuz-*)
  [ -e "${images[0]}" ] || die "${packages[*]} holds no kernel: name a versioned package, not a meta-package"
  release=${images[0]##*/vmlinuz-}
  [ -e "$kernel/complete" ] || depmod --basedir "$kernel" "$release"
  touch "$kernel/complete"
}

write_job() {
  echo "export CI=true PODWIRE_LAB_VM=1 PODWIRE_LAB_SLOWDOWN=10 PATH=/usr/sbin:/usr/bin:/sbin:/bin"
  printf 'export PODWIRE_LAB_TOOLS=%q\n' "$tools"
  for name in $(compgen -e | grep -E '^(PODWIRE_FULL|PODWIRE_LAB_SLOWDOWN|RUST_TEST_THREADS|CARGO_MANIFEST_DIR)$'); do
    printf 'export %s=%q\n' "$name" "${!name}"
  done
  printf 'cd %q && exec' "$PWD"
  printf ' %q' "$@"
}

# The initramfs holds just the modules that reach this machine's files. The kernel loads the rest from there.
build_initramfs() {
  local root=$work/root busybox
  busybox=$(PATH=$tools/usr/bin:$tools/bin:$PATH command -v busybox)
  mkdir -p "$root"/{bin,modules}
  cp "$busybox" "$root/bin/"
  cp "$scripts/vm-init.sh" "$root/init"
  ln -s "$kernel/lib/modules/$release" "$root/all-modules"
  modprobe --config /dev/null --dirname "$kernel" --set-version "$release" --show-depends \
    --all virtio_pci 9pnet_virtio 9p overlay |
    awk '$1 == "insmod" && !seen[$2]++ { printf "%02d %s\n", NR, $2 }' |
    while read -r order module; do
      case $module in *.xz) xz -dc ;; *.zst) zstd -dc ;; *) cat ;; esac <"$module" >"$root/modules/$order.ko"
    done
  write_job "$@" >"$root/job"
  (cd "$root" && find . | "$busybox" cpio -o -H newc 2>/dev/null) >"$work/initramfs"
}

# boot SECONDS KERNEL-ARGUMENTS QEMU-ARGUMENT...
boot() {
  local qemu=(qemu-system-x86_64) own=$tools/qemu/usr
  if ! have qemu-system-x86_64; then
    qemu=(env LD_LIBRARY_PATH="$own/lib/x86_64-linux-gnu:$own/../lib/x86_64-linux-gnu"
      QEMU_MODULE_DIR="$own/lib/x86_64-linux-gnu/qemu"
      "$own/bin/qemu-system-x86_64" -L "$own/share/qemu" -L "$own/share/seabios")
  fi
  timeout --foreground --kill-after 5 "$1" "${qemu[@]}" \
    -nodefaults -no-user-config -nic none -display none -no-reboot -m 2G -smp 2 \
    -kernel "$kernel/boot/vmlinuz-$release" -initrd "$work/initramfs" \
    -append "console=ttyS0 loglevel=3 panic=-1 mitigations=off $2" "${@:3}" </dev/null
}

# Nested virtual machines often have a /dev/kvm that cannot boot anything.
kvm_works() {
  [ -w /dev/kvm ] || return
  boot 5 "rdinit=/bin/busybox -- echo booted" -accel kvm -cpu host -serial "file:$work/probe" 2>/dev/null
  grep -qs '^booted' "$work/probe"
}

fetch_kernel
build_initramfs "$@"
if kvm_works; then machine=(-accel kvm -cpu host); else machine=(-accel tcg -cpu qemu64); fi
say "booting $release with ${machine[1]}"

# The second serial port carries the exit status alone, so that no output can pass for it.
seconds=${KERNEL_TIMEOUT:-1800}
boot "$seconds" "" "${machine[@]}" -serial stdio -serial "file:$work/status" \
  -virtfs local,path=/,mount_tag=machine,security_model=none,readonly=on,multidevs=remap | sed -u 's/\r$//' ||
  die "QEMU failed, or $1 did not finish within $seconds s on $release"
status=$(tr -dc 0-9 <"$work/status")
[ "$status" = 0 ] || die "$1 failed on $release (${status:-the machine stopped before it ended})"
