#!/usr/bin/env bash
# Builds a tarball, a .deb and an RPM, each with CRIU in it, and prints their paths.
#
#   packaging/build.sh [--binaries FOLDER] [--criu FOLDER] [OUTPUT]      default output: target/packages
#
# With --binaries, it packs the `ckpt` and `restart` in that folder and compiles nothing.
# With --criu, it packs the folder that `ckpt setup-criu` has made there.
set -euo pipefail
umask 022

usage() {
    echo "usage: packaging/build.sh [--binaries FOLDER] [--criu FOLDER] [OUTPUT]" >&2
    exit 2
}

while [[ ${1:-} == -* ]]; do
    (($# > 1)) || usage
    case $1 in
        --binaries) binaries=$(realpath "$2") ;;
        --criu) criu_folder=$(realpath "$2") ;;
        *) usage ;;
    esac
    shift 2
done
(($# < 2)) || usage
output=${1:+$(realpath -m "$1")}

cd "$(dirname "$0")/.."
source scripts/common.sh
target=$(realpath -m "${CARGO_TARGET_DIR:-target}")
readonly output=${output:-$target/packages}
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

if [[ -z ${binaries:-} ]]; then
    CKPT_TOOLCHAIN=${CKPT_TOOLCHAIN:-$target/toolchain} install_portable_toolchain ||
        fail "the compiler for glibc 2.28 comes from conda-forge: install micromamba, or pack your own build with --binaries"
    build_portable
    binaries=$release
fi
criu=$(scripts/setup-criu.sh "${criu_folder:-$target/criu}")
version=$("$binaries/ckpt" --version | cut -d' ' -f2)
# Searching the bytes also finds what the embedded job root and libraries need.
glibc=$(grep -aoE 'GLIBC_2\.[0-9]+' "$binaries/ckpt" | sort -V | tail -n 1)

# Lays out an installation under the prefix $1.
stage() {
    local bin=$1/bin share=$1/share links=$1/lib/ckpt/bin
    install -D --strip -t "$bin" "$binaries/ckpt" "$binaries/restart"
    install -D -m 644 -t "$1/include" include/*
    install -D -m 644 -t "$share/doc/ckpt" README.md LICENSE
    install -D -m 644 -t "$share/doc/ckpt/docs" docs/*.md docs/*.svg

    # Off the default PATH, so that the system's own launcher stays as it is.
    mkdir -p "$links"
    ln -s ../../../bin/ckpt "$links/mpiexec"
    ln -s ../../../bin/ckpt "$links/mpirun"
    cp -RT "${criu%/*}" "$1/lib/ckpt/criu"

    "$bin/ckpt" manpages "$share/man/man1"
    gzip -9n "$share"/man/man1/*.1
    mkdir -p "$share"/{bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    "$bin/ckpt" completions bash >"$share/bash-completion/completions/ckpt"
    "$bin/ckpt" completions zsh >"$share/zsh/vendor-completions/_ckpt"
    "$bin/ckpt" completions fish >"$share/fish/vendor_completions.d/ckpt.fish"
}

# Prints a template of this folder with its @NAMES@ filled in.
fill_in() {
    sed -e "s/@VERSION@/$version/" -e "s/@GLIBC@/${glibc#GLIBC_}/" -e "s/@SIZE@/$(du -sk "$work/usr" | cut -f1)/" "packaging/$1"
}

make_tarball() {
    local name=ckpt-$version-linux-x86_64
    cp -a "$work/usr" "$work/$name"
    install -D -m 644 packaging/module.lua "$work/$name/share/modulefiles/ckpt/$version.lua"
    tar -C "$work" --owner=0 --group=0 --sort=name -czf "$output/$name.tar.gz" "$name"
    echo "$output/$name.tar.gz"
}

make_deb() {
    local root=$work/deb package=$output/ckpt_${version}_amd64.deb
    mkdir -p "$root/DEBIAN"
    cp -a "$work/usr" "$root"
    cp LICENSE "$root/usr/share/doc/ckpt/copyright"
    fill_in control >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >/dev/null
    echo "$package"
}

make_rpm() {
    local name=ckpt-$version-1.x86_64.rpm
    if ! command -v rpmbuild >/dev/null; then
        echo "No rpmbuild: leaving out the RPM" >&2
        return
    fi
    fill_in ckpt.spec >"$work/ckpt.spec"
    rpmbuild -bb --quiet --define "_topdir $work/rpm" --define "staged $work/usr" "$work/ckpt.spec" >&2
    cp "$work/rpm/RPMS/x86_64/$name" "$output"
    echo "$output/$name"
}

mkdir -p "$output"
stage "$work/usr"
make_tarball
make_deb
make_rpm
