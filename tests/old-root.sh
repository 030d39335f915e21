# shellcheck shell=bash
# Makes a root file system with Enterprise Linux 8's C library, BusyBox, and steps.c built for them.
root=$1 tools=$2 programs=$3
sysroot=$tools/toolchain/x86_64-conda-linux-gnu/sysroot

umask 022
mkdir -p "$root"/{bin,etc,lib64}
mkdir -m 1777 "$root/tmp"
for name in ld-linux-x86-64.so.2 libc.so.6 libm.so.6 libdl.so.2 libpthread.so.0 librt.so.1 libutil.so.1 libresolv.so.2 \
    libnss_files.so.2; do
    install "$sysroot/lib64/$name" "$root/lib64"
done
install "$tools/guest/programs/bin/busybox" "$root/bin"
chroot "$root" /bin/busybox --install -s /bin
"$tools/toolchain/bin/x86_64-conda-linux-gnu-gcc" -O2 -o "$root/bin/steps" "$programs/steps.c" \
    -I "$tools/mpich5/include" -L "$tools/mpich5/lib" -Wl,-rpath,"$tools/mpich5/lib" -lmpi
