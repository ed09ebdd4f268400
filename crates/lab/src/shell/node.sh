#!/bin/sh
# node.sh NAME LAB-FILES CGROUP2-MOUNT [V1-CONTROLLERS]...: lays out a node's files, from inside its new namespaces.
set -eu
name=$1 files=$2 cgroup2=$3
shift 3

echo "$name" >/proc/sys/kernel/hostname
cd "$files"
for folder in /run /var/lib /var/log; do
  mount -n -t tmpfs -o mode=755 tmpfs "$folder"
done
# The lab's own files have just been covered, and are still to be had as the working folder.
mkdir -p "$files"
mount -n --no-canonicalize --bind . "$files"
cd /

# A new sysfs shows this node's links, and new cgroup mounts begin at this node's cgroup.
umount -n -l /sys
mount -n -t sysfs -o ro sysfs /sys
[ "$cgroup2" = /sys/fs/cgroup ] || mount -n -t tmpfs -o mode=755 tmpfs /sys/fs/cgroup
if [ -n "$cgroup2" ]; then
  mkdir -p "$cgroup2"
  mount -n -t cgroup2 cgroup2 "$cgroup2"
fi
for controllers; do
  folder=/sys/fs/cgroup/${controllers#name=}
  case $controllers in name=*) controllers=none,$controllers ;; esac
  mkdir "$folder"
  mount -n -t cgroup -o "$controllers" cgroup "$folder"
done

# Of the sysctls, only net.* are the node's own.
mount -n --bind /proc/sys /proc/sys
mount -n --bind /proc/sys/net /proc/sys/net
mount -n -o remount,bind,ro /proc/sys

# Runtimes need shared mounts. These were made private first, so nothing reaches the machine.
mount -n --make-rshared /
