#!/bin/sh
# reap.sh RECORD: waits until the lab's owner lets go of RECORD, then removes the lab.
# Namespaces, links and mounts last only as long as the processes in the recorded cgroups.
record=$1
exec 9<"$record" || exit 0
flock 9
[ -f "$record/cgroups" ] || exit 0

for _ in $(seq 400); do
  busy=
  while read -r cgroup; do
    [ "${cgroup##*/}" = "podwire-lab-${record##*/}" ] || continue
    [ -d "$cgroup" ] || continue
    if [ -e "$cgroup/cgroup.kill" ]; then
      echo 1 >"$cgroup/cgroup.kill"
    elif [ -e "$cgroup/cgroup.events" ]; then # cgroup2 before Linux 5.14
      find "$cgroup" -name cgroup.procs -exec cat {} + | while read -r pid; do
        # A process of another pid namespace is listed as 0.
        [ "$pid" = 0 ] || kill -KILL "$pid"
      done
    fi
    find "$cgroup" -depth -type d -exec rmdir {} + || busy=1
  done <"$record/cgroups"
  [ -n "$busy" ] || exec rm -r "$record"
  sleep 0.05
done
exit 1
