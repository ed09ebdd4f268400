#!/bin/bash
# Installs what is missing for the given groups. Starts and enables no service, and leaves the network alone.
#
#   scripts/setup.sh [build] [lab] [kubernetes] [browser] [lint] [vm] [data-planes] [relay] [fuzz]        (default: the first five)
set -euo pipefail
# shellcheck source=scripts/lib.sh
. "$(dirname "$0")/lib.sh"

install=()    # packages for the machine
unpacked=()   # packages that would start a service or displace Docker's, so they go into $tools
components=() # parts of the Rust toolchain
emulator=
servers=
sshd=
kubernetes=
browser=
builds=
deny=

# program NAME [PACKAGE]
program() { have "$1" || install+=("${2:-$1}"); }
header() { [ -e "/usr/include/$1" ] || install+=("$2"); }
library() { grep -qF "$1" <<<"$(ldconfig -p)" || install+=("$2"); }
tool() { [ -e "$tools/.unpacked/$1" ] || unpacked+=("$1"); }
# component CARGO-COMMAND NAME
component() { cargo "$1" --version >/dev/null 2>&1 || components+=("$2"); }

want() {
  case $1 in
    build)
      have cargo || die "Rust is missing: install it from https://rustup.rs"
      program gcc
      program clang
      header stdio.h libc6-dev
      header linux/bpf.h linux-libc-dev
      program node nodejs
      program npm
      builds=1
      ;;
    lab)
      program ip iproute2
      program nsenter util-linux
      program mount
      program ps procps
      program nft nftables
      program iptables
      program conntrack
      program ethtool
      program socat
      program strace
      # Elsewhere it is part of each kernel's own tools, and the tests that need it are skipped without it.
      ! grep -qx ID=debian /etc/os-release || program bpftool
      library libseccomp.so.2 libseccomp2
      tool containerd
      tool runc
      tool containernetworking-plugins
      tool busybox-static
      tool tinyproxy-bin
      program setpriv util-linux
      program strip binutils
      program git
      program curl
      program openssl
      [ -e "$tools/.unpacked/servers" ] || servers="ngircd oidentd postgresql"
      # fail2ban runs on the system's own.
      [ -x /usr/bin/python3 ] || install+=(python3)
      [ -e "$tools/.unpacked/sshd" ] || sshd="openssh-server openssh-client rsyslog fail2ban"
      ;;
    kubernetes)
      program openssl
      kubernetes=1
      ;;
    browser)
      program tmux
      have chromium || have google-chrome || have chromium-browser || browser=chromium
      ;;
    lint)
      program shellcheck
      component clippy clippy
      component fmt rustfmt
      [ -e "$tools/cargo-deny/bin/cargo-deny" ] || have cargo-deny || deny=1
      ;;
    vm)
      program modprobe kmod
      program xz xz-utils
      program zstd
      tool busybox-static
      have qemu-system-x86_64 || [ -e "$tools/.unpacked/qemu" ] || emulator=qemu-system-x86
      ;;
    data-planes)
      tool ipvsadm
      tool openvswitch-common
      tool openvswitch-switch
      library libnl-genl-3.so.200 libnl-genl-3-200
      library libpopt.so.0 libpopt0
      library libcap-ng.so.0 libcap-ng0
      library libnuma.so.1 libnuma1
      library libunbound.so.8 libunbound8
      library libxdp.so.1 libxdp1
      ;;
    relay)
      tool haproxy
      library liblua5.3.so.0 liblua5.3-0
      library libopentracing-c-wrapper.so.0 libopentracing-c-wrapper0
      ;;
    fuzz)
      program g++
      ;;
    *) die "no group is called '$1': choose from build, lab, kubernetes, browser, lint, vm, data-planes, relay and fuzz" ;;
  esac
}

mark_unpacked() {
  mkdir -p "$tools/.unpacked"
  for name; do touch "$tools/.unpacked/$name"; done
}

check_node() {
  [ -z "$builds" ] || ! have node || [ "$(node -p 'parseInt(process.versions.node)')" -ge 18 ] ||
    die "the web page needs Node.js 18 or later, and this is $(node --version): see https://nodejs.org"
}

[ $# -gt 0 ] || set -- build lab kubernetes browser lint
for group; do want "$group"; done
check_node

# Ubuntu's is a snap, which would start a service.
if [ -n "$browser" ] && grep -qx ID=debian /etc/os-release; then
  install+=("$browser" fonts-dejavu-core)
elif [ -n "$browser" ]; then
  say "there is no Chromium or Chrome on the PATH, so the page's tests will be skipped"
fi

if [ ${#components[@]} -gt 0 ]; then
  have rustup || die "missing, and there is no rustup to add them: ${components[*]}"
  say "adding to the Rust toolchain: ${components[*]}"
  rustup component add "${components[@]}"
fi

[ -z "$kubernetes" ] || "$(dirname "$0")/setup-kubernetes.sh"
[ -z "$deny" ] || from_conda "$tools/cargo-deny" cargo-deny=0.19 ||
  die "cargo-deny could not be installed: install micromamba or pip and try again, or run: cargo install cargo-deny"

[ -n "${install[*]}${unpacked[*]}$emulator$servers$sshd" ] || exit 0

if ! have apt-get; then
  [ -z "${install[*]}$emulator" ] ||
    die "install these with your package manager (the names are Debian's): ${install[*]} $emulator"
  [ ${#unpacked[@]} = 0 ] ||
    say "the lab will use this machine's own copies of these, and skip tests without them: ${unpacked[*]}"
  [ -z "$servers$sshd" ] ||
    say "only apt can fetch these, so the tests that need them will be skipped: $servers $sshd"
  exit 0
fi

refresh_package_lists
if [ ${#install[@]} -gt 0 ]; then
  install_packages "${install[@]}"
  check_node
fi
if [ ${#unpacked[@]} -gt 0 ]; then
  mapfile -t unpacked < <(printf '%s\n' "${unpacked[@]}" | sort -u)
  unpack "$tools" "${unpacked[@]}"
  # Its install script would have made this link.
  [ ! -d "$tools/usr/lib/openvswitch-switch" ] || ln -sf ../lib/openvswitch-switch/ovs-vswitchd "$tools/usr/sbin/"
  mark_unpacked "${unpacked[@]}"
fi
if [ -n "$servers" ]; then
  # These are unpacked even if the machine has them. The package `postgresql` only names the current version.
  version=$(apt-cache depends postgresql | sed -n 's/^ *Depends: postgresql-\([0-9]*\)$/\1/p')
  [ -n "$version" ] || die "apt does not know the package postgresql: check its sources"
  packages=(ngircd oidentd "postgresql-$version" "postgresql-client-$version" libpq5)
  lacking=$(not_installed "${packages[@]}")
  # PostgreSQL loads LLVM only to compile large queries, and only its wrappers are Perl.
  mapfile -t libraries < <(grep '^lib' <<<"$lacking" | grep -Ev '^lib(pq5|llvm|z3)|perl')
  unpack "$tools/servers" "${packages[@]}" "${libraries[@]}"
  mark_unpacked servers
fi
if [ -n "$sshd" ]; then
  # Installed, three of these would start a service.
  read -ra packages <<<"$sshd"
  mapfile -t libraries < <(not_installed "${packages[@]}" | grep '^lib')
  unpack "$tools/sshd" "${packages[@]}" "${libraries[@]}"
  mark_unpacked sshd
fi
if [ -n "$emulator" ]; then
  # Ubuntu's QEMU enables a service, so it is unpacked too, with the libraries that the machine lacks.
  plan=$(apt-get install --simulate --no-install-recommends "$emulator")
  mapfile -t packages < <(awk '$1 == "Inst" { print $2 }' <<<"$plan")
  unpack "$tools/qemu" "${packages[@]}"
  mark_unpacked qemu
fi
