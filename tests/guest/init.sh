#!/busybox sh
# shellcheck shell=sh
# A guest's first process. It makes the host's files the root, since a process in a chroot may not make user namespaces.
set -e
/busybox mkdir -p /bin /dev /new
/busybox --install -s /bin
for module in /*.ko; do
    # A module for instructions that the processor lacks does not load.
    insmod "$module" || true
done
mount -t devtmpfs dev /dev
mount -t 9p -o ro,trans=virtio,version=9p2000.L,cache=loose,msize=512000 host /new
mount -t ext4 -o usrquota /dev/vda /new/var/tmp
mount --move /dev /new/dev
exec switch_root /new /var/tmp/start.sh
