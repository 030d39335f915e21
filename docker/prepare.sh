#!/usr/bin/env bash
# Does the slow part of the tests' image, once, and prints the name of its base image. Needs root.
#
# The base is made with debootstrap, so nothing is pulled from a registry. It is this machine's
# Debian release, so binaries built here run in it.
#
#   prepare.sh CACHE_FOLDER
set -euo pipefail

readonly cache=${1:?usage: prepare.sh CACHE_FOLDER}
# shellcheck source=/dev/null
suite=$(. /etc/os-release && echo "$VERSION_CODENAME")
readonly image=ckpt-base:$suite archive=$cache/base-$suite.tar

mkdir -p "$cache"
exec 9<"$cache"
flock 9
if ! docker image inspect "$image" >/dev/null 2>&1; then
    if [[ ! -e $archive ]]; then
        # shellcheck disable=SC2016 # apt expands this itself
        mirror=${DEBIAN_MIRROR:-$(apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p)}
        rm -rf --one-file-system "$cache/root"
        # In a mount namespace, so that its mounts go away even if it is killed.
        unshare --mount debootstrap --variant=minbase "$suite" "$cache/root" ${mirror:+"$mirror"} >&2
        # The image uses this machine's mirror, so it needs this machine's settings for it.
        apt-config dump | sed -nE '/^Acquire::(Check-Valid-Until|Check-Date|https?::Proxy) /p' \
            >"$cache/root/etc/apt/apt.conf.d/50mirror"
        tar -C "$cache/root" --exclude='./var/cache/apt/archives/*.deb' -cf "$archive.partial" .
        rm -rf --one-file-system "$cache/root"
        mv "$archive.partial" "$archive"
    fi
    docker import "$archive" "$image" >&2
fi
checkout=$(dirname "$0")/..
docker build --network host --build-arg "BASE=$image" --target runtime --tag "ckpt-runtime:$suite" \
    --file "$checkout/docker/Dockerfile" "$checkout" >&2
echo "$image"
