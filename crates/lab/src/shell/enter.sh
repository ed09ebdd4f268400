#!/bin/sh
# enter.sh CGROUP... -- COMMAND...: becomes COMMAND, with the same pid, inside those cgroups.
while [ "$1" != -- ]; do
  echo $$ >"$1/cgroup.procs" || exit 125
  shift
done
shift
exec "$@"
