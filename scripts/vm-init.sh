#!/bin/busybox sh
# shellcheck shell=dash
# The first process of test-kernel.sh's virtual machine: runs /job on the real machine's files.
set -eu
[ $$ = 1 ] || { echo "this only runs inside the virtual machine of test-kernel.sh" >&2; exit 1; }
/bin/busybox --install -s /bin
export PATH=/bin
for module in /modules/*.ko; do
  [ ! -e "$module" ] || insmod "$module"
done

mkdir /machine /memory /new
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 machine /machine
mount -t tmpfs tmpfs /memory
mkdir /memory/changes /memory/work
mount -t overlay -o lowerdir=/machine,upperdir=/memory/changes,workdir=/memory/work overlay /new

mount -t proc proc /new/proc
mount -t sysfs sysfs /new/sys
mount -t cgroup2 -o nsdelegate cgroup2 /new/sys/fs/cgroup
mount -t devtmpfs devtmpfs /new/dev
mount -t tmpfs tmpfs /new/run
ln -s /proc/self/fd /new/dev/fd
mkdir -p /new/lib/modules
mount -t tmpfs tmpfs /new/lib/modules
cp -P /all-modules "/new/lib/modules/$(uname -r)"
cp /job /bin/busybox /new/run/

# shellcheck disable=SC2016 # the next shell expands these
exec switch_root /new /run/busybox sh -c '
  echo "uname -r: $(uname -r)"
  # Modules load on demand, but these not for a request from inside a namespace, or only through aliases.
  /sbin/modprobe --all veth bridge br_netfilter nf_conntrack_netlink tcp_diag udp_diag
  /bin/bash /run/job </dev/null 2>&1
  echo $? >/dev/ttyS1
  /run/busybox poweroff -f'
