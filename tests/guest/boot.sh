#!/usr/bin/env bash
# Runs a command as root in a QEMU guest, prints its output, and exits with its status.
#
#   tests/guest/boot.sh 5.10|6.1|6.12 COMMAND...
#
# The guest is emulated, and has two NUMA nodes of one CPU each. It sees this machine's files,
# read-only, and has a fresh ext4 disk for /var/tmp. The variables CKPT_* are passed on.
# CKPT_GUEST_CPU names QEMU's processor model. The guest has a network device only if CKPT_GUEST_TAP names a tap
# device for it, and then CKPT_GUEST_MAC is its address.
set -euo pipefail
PATH=$PATH:/usr/sbin:/sbin

readonly tools=${CKPT_TEST_TOOLS:-/opt/ckpt-test}
readonly kernel=$tools/guest/${1:?needs a kernel} programs=$tools/guest/programs
here=$(realpath "$(dirname "$0")")
shift
[[ -d $kernel && -d $programs ]] || {
    echo "boot.sh: $kernel is missing: run scripts/test-guests.sh" >&2
    exit 125
}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

make_initramfs() {
    local release number=10 module
    release=$(ls "$kernel/lib/modules")
    install -D -t "$work/initramfs" "$programs/bin/busybox"
    install "$here/init.sh" "$work/initramfs/init"
    # The numbers keep the order in which the modules must be loaded.
    while read -r module; do
        number=$((number + 1))
        xz --decompress --stdout --force "$module" >"$work/initramfs/$number.ko"
    done < <(modprobe --dirname "$kernel" --set-version "$release" --all --show-depends \
        virtio_pci virtio_blk 9pnet_virtio 9p crc32c_generic ext4 quota_v2 | awk '$1 == "insmod" && !seen[$2]++ { print $2 }')
    (cd "$work/initramfs" && find . | cpio --quiet --create --format=newc) >"$work/initramfs.cpio"
}

# The disk has a copy of the compiled test programs, as the tests add to them.
make_disk() {
    mkdir -p "$work/disk" "$tools/programs"
    cp -R "$tools/programs" "$work/disk"
    install "$here/start.sh" "$work/disk"
    {
        declare -p tools kernel programs "${!CKPT_@}" "${!RUST_@}"
        printf 'cd %q\ncommand=(%s)\n' "$PWD" "$(printf '%q ' "$@")"
    } >"$work/disk/settings"
    mkfs.ext4 -q -O quota -E lazy_journal_init -d "$work/disk" "$work/disk.img" 8G >/dev/null
}

make_initramfs
make_disk "$@"
options=(
    -L "$programs/usr/share/qemu" -L "$programs/usr/share/seabios" -nodefaults -display none -no-reboot
    # With a thread for each CPU, QEMU 7.2 lets one run code that the other has patched since, and Linux panics.
    -accel "tcg,thread=single" -cpu "${CKPT_GUEST_CPU:-max,la57=off}" -smp "2,sockets=2" -m 3G
    -object "memory-backend-ram,id=first,size=1536M" -numa "node,cpus=0,memdev=first"
    -object "memory-backend-ram,id=second,size=1536M" -numa "node,cpus=1,memdev=second"
    -kernel "$kernel"/boot/vmlinuz-* -initrd "$work/initramfs.cpio"
    -append "console=ttyS0 quiet loglevel=1 panic=-1 mitigations=off cryptomgr.notests tsc=reliable random.trust_cpu=on"
    -drive "file=$work/disk.img,format=raw,if=virtio,cache=unsafe"
    -virtfs "local,path=/,mount_tag=host,security_model=none,multidevs=remap,readonly=on"
    -serial stdio -serial "file:$work/status"
)
[[ -z ${CKPT_GUEST_TAP:-} ]] || options+=(
    -netdev "tap,id=tap,ifname=$CKPT_GUEST_TAP,script=no,downscript=no"
    -device "virtio-net-pci,netdev=tap,mac=$CKPT_GUEST_MAC,romfile="
)
QEMU_MODULE_DIR=$programs/usr/lib/x86_64-linux-gnu/qemu \
    LD_LIBRARY_PATH=$programs/usr/lib/x86_64-linux-gnu:$programs/lib/x86_64-linux-gnu \
    timeout --foreground --signal=KILL "${CKPT_GUEST_SECONDS:-3600}" "$programs/usr/bin/qemu-system-x86_64" "${options[@]}" </dev/null |
    sed --unbuffered 's/\r$//'
status=$(tr -dc 0-9 <"$work/status")
exit "${status:-125}"
