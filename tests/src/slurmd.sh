#!/bin/sh
# Runs slurmd in a cgroup of its host's own, which it finds at /run/cgroup and takes for the root.
# switch.sh removes the cgroup.
set -eu
own="$1/$(hostname)" machine=/sys/fs/cgroup root=/run/cgroup
mkdir -m 755 $root

if [ -e $machine/cgroup.controllers ]; then
    # Slurm 22.05 does not see the last controller of the list, so that must not be memory.
    controllers='+memory +cpu +cpuset +pids'
    mkdir -p "$machine/$own/init.scope"
    echo "$controllers" | tee $machine/cgroup.subtree_control "$machine/$1/cgroup.subtree_control"
    # The namespace starts at the cgroup of the moment, and Slurm looks for the root above that of pid 1.
    echo $$ >"$machine/$own/cgroup.procs"
    prepare="mount -t cgroup2 cgroup $root
        echo 1 >$root/init.scope/cgroup.procs
        mkdir -p $root/system.slice/slurmd.service
        echo $$ >$root/system.slice/slurmd.service/cgroup.procs
        echo $controllers | tee $root/cgroup.subtree_control $root/system.slice/cgroup.subtree_control"
else
    prepare=true
    for controller in memory freezer; do
        cgroup=$machine/$controller$(sed -n "s/^[0-9]*:$controller://p" /proc/self/cgroup)/$own
        mkdir -p "$cgroup" $root/$controller
        echo $$ >"$cgroup/cgroup.procs"
        prepare="$prepare; mount -t cgroup -o $controller cgroup $root/$controller"
    done
fi
exec unshare --cgroup sh -ec "$prepare; exec slurmd -D"
