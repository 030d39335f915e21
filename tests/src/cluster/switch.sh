#!/bin/sh
# Runs in new network and mount namespaces, which become the cluster's switch and the pattern for
# its hosts' mounts. Holds them until stdin closes, and then removes the cluster's folder and cgroups.
set -eu
folder=$1

# The hosts are dying at the same moment, and may still create a file.
remove_folder() {
    umount --lazy "$folder" || true
    for _ in 1 2 3 4 5; do
        find /sys/fs/cgroup -depth -type d -path "*/${folder##*/}*" -delete 2>/dev/null &&
            rm -rf "$folder" 2>/dev/null && return
        sleep 1
    done
    rm -rf "$folder"
}
trap remove_folder EXIT

# The mount is shared, so that what is later mounted here appears on every host.
mount --bind "$folder" "$folder"
mount --make-shared "$folder"
for name in passwd group shadow hosts nsswitch.conf ssh slurm; do
    [ ! -e "/etc/$name" ] || mount --bind "$folder/etc/$name" "/etc/$name"
done
mount --bind "$folder/tmp" /tmp

cd /proc/sys/net
echo 1 >ipv4/ip_forward
echo 1 >ipv6/conf/all/forwarding
echo 0 >ipv6/conf/default/accept_dad
echo ready
cat >/dev/null
