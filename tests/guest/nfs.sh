#!/bin/sh
# Mounts a folder of SERVER by NFS. On that host it starts the kernel's server first. The daemons end with the host.
set -e
programs=$1 server=$2 exported=$3 mounted=$4 version=$5
export PATH="$programs/usr/sbin:$programs/sbin:$PATH"
export LD_LIBRARY_PATH="$programs/usr/lib/x86_64-linux-gnu:$programs/lib/x86_64-linux-gnu"

trap '[ $? = 0 ] || cat /run/nfs.log >&2' EXIT

serve() {
    /var/tmp/modprobe nfsd
    mount -t nfsd nfsd /proc/fs/nfsd
    exportfs -i -o rw,no_subtree_check,no_root_squash,fsid=0 "*:$exported"
    rpc.mountd
    rpc.rquotad
    rpc.nfsd --grace-time 10 --lease-time 30 2
}

mount -t tmpfs tmpfs /var/lib
mkdir -p /var/lib/nfs/sm /var/lib/nfs/sm.bak /var/lib/nfs/v4recovery /run/rpcbind
touch /var/lib/nfs/etab /var/lib/nfs/rmtab
grep -q ^_rpc: /etc/passwd || echo _rpc:x:101:65534::/run/rpcbind:/bin/false >>/etc/passwd
/var/tmp/modprobe --all nfsv3 nfsv4
# The daemons must not keep the caller's output open.
{
    rpcbind
    rpc.statd --no-notify
    [ "$server" != "$(hostname)" ] || serve
} </dev/null >/run/nfs.log 2>&1
# Version 4 counts paths from the folder that has fsid 0.
[ "$version" = 3 ] || exported=/
# The server may still be booting.
for _ in $(seq 300); do
    ! mount.nfs -o "vers=$version,retry=0" "$server:$exported" "$mounted" || exit 0
    sleep 1
done
exit 1
