#!/usr/bin/env bash
# Unpacks QEMU, the NFS tools and Debian's kernels into a folder, unless they are there. It installs none of them,
# since they would start services or replace this machine's own packages.
# Usage: tests/guest/setup.sh FOLDER
set -euo pipefail
cd "$(dirname "$0")/../.."
source scripts/common.sh

readonly folder=${1:?needs a folder}
declare -rA suite_of_kernel=([5.10]=bullseye [6.1]=bookworm [6.12]=trixie)

install_packages kmod cpio e2fsprogs xz-utils
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# unpack NAME PACKAGE_FILE...: unpacks into a folder that gets its name only when it is whole.
unpack() {
    local target=$folder/$1 package
    rm -rf "$target.partial"
    mkdir -p "$target.partial"
    for package in "${@:2}"; do
        dpkg-deb --extract "$package" "$target.partial"
    done
    if [[ -d $target.partial/boot ]]; then
        [[ -e $target.partial/lib ]] || ln -s usr/lib "$target.partial/lib"
        PATH=$PATH:/usr/sbin depmod --basedir "$target.partial" "$(ls "$target.partial/lib/modules")"
    fi
    mv "$target.partial" "$target"
}

if [[ ! -d $folder/programs ]]; then
    say "Unpacking QEMU and the NFS tools"
    # shellcheck disable=SC1091 # it is the machine's
    own_suite=$(source /etc/os-release && echo "$VERSION_CODENAME")
    use_suite "$work" "$own_suite"
    # This fetches the packages themselves, and only those of their dependencies that the machine lacks.
    apt-get "${private[@]}" install --yes --download-only --reinstall --no-install-recommends --allow-downgrades \
        qemu-system-{x86,common,data} seabios busybox-static nfs-kernel-server nfs-common rpcbind quota >/dev/null
    unpack programs "$work/$own_suite"/cache/archives/*.deb
fi

for kernel in "${!suite_of_kernel[@]}"; do
    [[ ! -d $folder/$kernel ]] || continue
    say "Unpacking Linux $kernel"
    use_suite "$work" "${suite_of_kernel[$kernel]}"
    package=$(apt-cache "${private[@]}" -o Dir::State::status=/dev/null depends linux-image-amd64 | grep -om 1 'linux-image-[0-9].*')
    (cd "$work" && apt-get "${private[@]}" download "$package")
    unpack "$kernel" "$work/$package"_*.deb
done
