#!/bin/sh
# runc without the limits that containerd and the kubelet ask for: a node's cgroup2 has no controllers.
# Nor does it grant CAP_SYS_RESOURCE, which some machines withhold even from root.
capability='s/,"CAP_SYS_RESOURCE"//g'
limits='s/"\(cpu\|memory\|unified\)":{[^}]*}/"\1":{}/g; s/"hugepageLimits":\[[^]]*]/"hugepageLimits":[]/'
previous=
for argument; do
  case $previous in
    --bundle) sed -i "$limits; $capability" "$argument/config.json" ;;
    --process) sed -i "$capability" "$argument" ;;
  esac
  previous=$argument
done
exec runc "$@"
