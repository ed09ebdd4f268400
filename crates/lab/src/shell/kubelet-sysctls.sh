#!/bin/sh
# The kubelet insists on these values, which belong to the whole machine. It gets plain files that hold them.
set -eu
mkdir -p /run/lab/sysctls
while read -r key value; do
  echo "$value" >"/run/lab/sysctls/${key##*/}"
  mount -n --bind "/run/lab/sysctls/${key##*/}" "/proc/sys/$key"
done <<LIST
kernel/keys/root_maxbytes 25000000
kernel/keys/root_maxkeys 1000000
kernel/panic 10
kernel/panic_on_oops 1
vm/overcommit_memory 1
vm/panic_on_oom 0
LIST
