#!/bin/sh
# runc without the limits that containerd and the kubelet ask for: a node's cgroup2 has no controllers.
# Nor can it grant CAP_SYS_RESOURCE on a machine that withholds that from root.
previous=
for argument; do
  [ "$previous" != --bundle ] || sed -i 's/"\(cpu\|memory\|unified\)":{[^}]*}/"\1":{}/g; s/"hugepageLimits":\[[^]]*]/"hugepageLimits":[]/
    s/,"CAP_SYS_RESOURCE"//g' \
    "$argument/config.json"
  previous=$argument
done
exec runc "$@"
