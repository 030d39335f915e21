#!/bin/sh
# Makes a guest a host of the test cluster in FOLDER: it gets an address, sshd, and its working folder from guest1 by NFS.
set -e
folder=$1 name=$2 address=$3 nfs_version=$4
trap 'echo node.sh has failed' EXIT

echo "$name" >/proc/sys/kernel/hostname
/var/tmp/modprobe virtio_net
ip address add "$address/24" dev eth0
ip link set eth0 up

# The guest's own disk hides the cluster's folder.
mkdir -p /run/host /run/sshd "$folder/bin" "$folder/home" "$folder/work" /var/tmp/exported
mount --bind / /run/host
mount --bind "/run/host$folder/bin" "$folder/bin"
chown tester: "$folder/home" /var/tmp/exported
mount -t tmpfs tmpfs /tmp

"${0%/*}/nfs.sh" "$CKPT_GUEST_PROGRAMS" guest1 /var/tmp/exported "$folder/work" "$nfs_version"
# Clusters with RDMA let their users pin any amount of memory.
prlimit --memlock=unlimited /usr/sbin/sshd -E /run/sshd.log
echo node.sh is ready
exec sleep infinity
