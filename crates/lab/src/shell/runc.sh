#!/bin/sh
# runc without the limits that containerd and the kubelet ask for: a node's cgroup2 has no controllers.
previous=
for argument; do
  [ "$previous" != --bundle ] || sed -i 's/"\(cpu\|memory\|unified\)":{[^}]*}/"\1":{}/g; s/"hugepageLimits":\[[^]]*]/"hugepageLimits":[]/' \
    "$argument/config.json"
  previous=$argument
done
exec runc "$@"
