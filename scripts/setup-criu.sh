#!/usr/bin/env bash
# Unpacks the CRIU that ckpt is tested with, and its libraries, from Debian's archive into a private folder.
# It needs no root and changes nothing else: the system's apt settings are only read, for their mirror.
#
#   setup-criu.sh [FOLDER]      default: ${XDG_DATA_HOME:-~/.local/share}/ckpt/criu
#
# FOLDER/criu then runs it. `ckpt` looks in the default folder, and in ../lib/ckpt/criu beside itself.
# CKPT_CRIU_VERSION asks for another version, and DEBIAN_MIRROR names another mirror.
set -euo pipefail
export LC_ALL=C

readonly version=${CKPT_CRIU_VERSION:-4.2.1}
readonly folder=${1:-${XDG_DATA_HOME:-$HOME/.local/share}/ckpt/criu}
readonly keyring=/usr/share/keyrings/debian-archive-keyring.gpg
# A version moves from the second of these to the first, which keeps it once it is released.
readonly suites=(forky sid)
readonly libraries=usr/lib/x86_64-linux-gnu
readonly tarball_remedy="Install the tarball or the RPM of ckpt, which carry CRIU, or name CRIU 4.2 or later with --criu"

fail() {
    echo "setup-criu: $*" >&2
    exit 1
}

# The archive that this machine's apt takes Debian itself from.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands these itself
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

# Prints the version of the CRIU in a folder, or nothing if none starts there.
version_in() {
    "$1/criu" --version 2>/dev/null | sed -n 's/^Version: //p' || true
}

# Downloads the packages of CRIU and of all that it needs. It fails if the suite has another version.
download_from() {
    local suite=$1 offered
    echo "deb [signed-by=$keyring] $mirror $suite main" >"$work/sources.list"
    apt-get "${private_apt[@]}" update >&2 || return
    offered=$(apt-cache "${private_apt[@]}" policy criu | sed -n 's/^ *Candidate: //p')
    if [[ $offered != "$version"-* ]]; then
        echo "setup-criu: Debian $suite has CRIU ${offered:-in no version}" >&2
        return 1
    fi
    apt-get "${private_apt[@]}" install --yes --download-only --no-install-recommends criu >&2
}

download() {
    local suite
    for suite in "${suites[@]}"; do
        ! download_from "$suite" || return 0
    done
    fail "cannot get CRIU $version from the mirror, and nothing has changed. $tarball_remedy"
}

# Keeps the program, its libraries and their terms, and drops the rest of the packages.
unpack() {
    local package
    for package in "$work"/cache/archives/*.deb; do
        dpkg -x "$package" "$work/all"
    done
    (cd "$work/all" && cp -P --parents usr/sbin/criu "$libraries"/*.so.* usr/share/doc/*/copyright "$work/criu/root")
    cp -RL /usr/share/common-licenses "$work/criu/root/usr/share"
}

list_sources() {
    local package
    cat <<TEXT
This folder holds Debian's unchanged builds of CRIU $version (GPL 2) and of the libraries that it needs. Their terms are in
root/usr/share/doc/*/copyright and root/usr/share/common-licenses.

To get the source of one, run "apt-get source NAME=VERSION" with Debian ${suites[0]} among apt's sources. Debian's
snapshot archive keeps every version after it has left the suite.

NAME=VERSION, and the project's own page:
TEXT
    for package in "$work"/cache/archives/*.deb; do
        # shellcheck disable=SC2016 # dpkg expands these itself
        dpkg-deb --show --showformat '${source:Package}=${source:Version} ${Homepage}\n' "$package"
    done | sort -u
}

# This CRIU needs a newer C library than the system may have, so it starts through that library's own loader.
write_wrapper() {
    cat >"$work/criu/criu" <<WRAPPER
#!/bin/sh
root=\${0%/*}/root
exec "\$root/$libraries/ld-linux-x86-64.so.2" --library-path "\$root/$libraries" "\$root/usr/sbin/criu" "\$@"
WRAPPER
    chmod 755 "$work/criu" "$work/criu/criu"
}

if [[ $(version_in "$folder") == "$version" ]]; then
    echo "$folder/criu"
    exit 0
fi
command -v apt-get >/dev/null || fail "this needs apt. $tarball_remedy"
[[ -r $keyring ]] || fail "$keyring is missing: install debian-archive-keyring"
[[ ! -e $folder || -f $folder/root/usr/sbin/criu ]] || rmdir "$folder" 2>/dev/null ||
    fail "$folder holds something else; name another folder"
mirror=${DEBIAN_MIRROR:-$(debian_mirror)}
[[ -n $mirror ]] || fail "apt knows no Debian mirror: run 'apt-get update', or set DEBIAN_MIRROR"

mkdir -p "$(dirname "$folder")"
work=$(realpath "$(mktemp -d "$folder.XXXXXX")")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,cache/archives/partial,criu/root}
: >"$work/status"
declare -ra private_apt=(
    -qq -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::State::status=$work/status" -o "Dir::Cache=$work/cache"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un 2>/dev/null)"
)
download
unpack
list_sources >"$work/criu/SOURCES"
write_wrapper
[[ $(version_in "$work/criu") == "$version" ]] || fail "the unpacked CRIU does not start, or is not $version. $tarball_remedy"

if [[ -e $folder ]]; then
    echo "setup-criu: replacing the CRIU in $folder with $version" >&2
    mv -T "$folder" "$work/replaced"
fi
mv -T "$work/criu" "$folder"
echo "$folder/criu"
