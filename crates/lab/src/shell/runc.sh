#!/bin/sh
# runc without the CPU weight that containerd gives every sandbox: a node's cgroup2 has no controllers.
previous=
for argument; do
  [ "$previous" != --bundle ] || sed -i 's/"cpu":{[^}]*}/"cpu":{}/' "$argument/config.json"
  previous=$argument
done
exec runc "$@"
