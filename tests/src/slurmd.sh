#!/bin/sh
# Runs slurmd in a cgroup of its host's own, which it takes for the root. switch.sh removes the cgroup.
set -eu
own="$1/$(hostname)" root=/sys/fs/cgroup

if [ -e $root/cgroup.controllers ]; then
    # Slurm 22.05 does not see the last controller of the list, so that must not be memory.
    mkdir -p "$root/$own/init.scope"
    echo +memory +cpu +cpuset +pids | tee $root/cgroup.subtree_control "$root/$1/cgroup.subtree_control"
    # The namespace starts at the cgroup of the moment, and Slurm looks for the root above that of pid 1.
    echo $$ >"$root/$own/cgroup.procs"
    prepare="mount -t tmpfs tmpfs $root
        mount -t cgroup2 cgroup $root
        echo 1 >$root/init.scope/cgroup.procs
        mkdir -p $root/system.slice/slurmd.service
        echo $$ >$root/system.slice/slurmd.service/cgroup.procs
        echo +memory +cpu +cpuset +pids | tee $root/cgroup.subtree_control $root/system.slice/cgroup.subtree_control"
else
    prepare="mount -t tmpfs -o mode=755 tmpfs $root"
    for controller in memory freezer; do
        cgroup=$root/$controller$(sed -n "s/^[0-9]*:$controller://p" /proc/self/cgroup)/$own
        mkdir -p "$cgroup"
        echo $$ >"$cgroup/cgroup.procs"
        prepare="$prepare; mkdir $root/$controller; mount -t cgroup -o $controller cgroup $root/$controller"
    done
fi
exec unshare --cgroup --mount --propagation=slave sh -ec "$prepare; exec slurmd -D"
