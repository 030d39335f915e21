#!/usr/bin/env bash
# Builds a .deb and a tarball, and prints their paths.
#
#   packaging/build.sh [--binaries FOLDER] [OUTPUT]      default output: target/packages
#
# With --binaries, it packs the `ckpt` and `restart` in that folder and compiles nothing.
set -euo pipefail
umask 022

checkout=$(cd "$(dirname "$0")/.." && pwd)
readonly checkout target=${CARGO_TARGET_DIR:-$checkout/target}

if [[ ${1:-} == --binaries ]]; then
    binaries=${2:?--binaries needs a folder}
    shift 2
else
    cargo build --release --locked --manifest-path "$checkout/Cargo.toml" --target-dir "$target"
    binaries=$target/release
fi
if [[ $# -gt 1 || ${1:-} == -* ]]; then
    echo "usage: packaging/build.sh [--binaries FOLDER] [OUTPUT]" >&2
    exit 2
fi
readonly output=${1:-$target/packages}
version=$("$binaries/ckpt" --version | cut -d' ' -f2)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT

# Lays out an installation under the prefix $1.
stage() {
    local bin=$1/bin share=$1/share links=$1/lib/ckpt/bin
    install -D --strip -t "$bin" "$binaries/ckpt" "$binaries/restart"
    install -D -m 644 -t "$1/include" "$checkout"/include/*
    install -D -m 644 -t "$share/doc/ckpt" "$checkout/README.md" "$checkout/LICENSE"
    install -D -m 644 -t "$share/doc/ckpt/docs" "$checkout"/docs/*.md

    # Off the default PATH, so that the system's own launcher stays as it is.
    mkdir -p "$links"
    ln -s ../../../bin/ckpt "$links/mpiexec"
    ln -s ../../../bin/ckpt "$links/mpirun"

    "$bin/ckpt" manpages "$share/man/man1"
    gzip -9n "$share"/man/man1/*.1
    mkdir -p "$share"/{bash-completion/completions,zsh/vendor-completions,fish/vendor_completions.d}
    "$bin/ckpt" completions bash >"$share/bash-completion/completions/ckpt"
    "$bin/ckpt" completions zsh >"$share/zsh/vendor-completions/_ckpt"
    "$bin/ckpt" completions fish >"$share/fish/vendor_completions.d/ckpt.fish"
}

make_tarball() {
    local name=ckpt-$version-linux-x86_64
    stage "$work/$name"
    tar -C "$work" --owner=0 --group=0 --sort=name -czf "$output/$name.tar.gz" "$name"
    echo "$output/$name.tar.gz"
}

make_deb() {
    local root=$work/deb package=$output/ckpt_${version}_amd64.deb glibc
    stage "$root/usr"
    cp "$root/usr/share/doc/ckpt/LICENSE" "$root/usr/share/doc/ckpt/copyright"
    # Searching the bytes also finds what the embedded job root and libraries need.
    glibc=$(grep -aoE 'GLIBC_2\.[0-9]+' "$root/usr/bin/ckpt" | sort -V | tail -n 1)
    mkdir "$root/DEBIAN"
    sed -e "s/@VERSION@/$version/" -e "s/@GLIBC@/${glibc#GLIBC_}/" -e "s/@SIZE@/$(du -sk "$root/usr" | cut -f1)/" \
        "$checkout/packaging/control" >"$root/DEBIAN/control"
    dpkg-deb --root-owner-group -Zgzip --build "$root" "$package" >/dev/null
    echo "$package"
}

mkdir -p "$output"
make_tarball
make_deb
