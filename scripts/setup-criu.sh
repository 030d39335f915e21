#!/usr/bin/env bash
# Unpacks a recent CRIU from Debian unstable into a private folder. Needs no root and changes
# nothing else: the system's apt settings are only read, for their mirror.
#
#   setup-criu.sh [FOLDER]      default: ${XDG_DATA_HOME:-~/.local/share}/ckpt/criu
#
# FOLDER/criu then runs it. `ckpt` looks in the default folder, and in ../lib/ckpt/criu beside itself.
set -euo pipefail

readonly folder=${1:-${XDG_DATA_HOME:-$HOME/.local/share}/ckpt/criu}
readonly keyring=/usr/share/keyrings/debian-archive-keyring.gpg

fail() {
    echo "setup-criu: $*" >&2
    exit 1
}

# The archive that this machine's apt takes Debian itself from.
debian_mirror() {
    # shellcheck disable=SC2016 # apt expands these itself
    apt-get indextargets --format '$(REPO_URI)' 'Origin: Debian' 'Label: Debian' | sed -n 1p
}

if "$folder/criu" --version >/dev/null 2>&1; then
    echo "$folder/criu"
    exit 0
fi
command -v apt-get >/dev/null || fail "this needs apt. Install CRIU 4.2 or later another way, and name it with --criu"
[[ -r $keyring ]] || fail "$keyring is missing: install debian-archive-keyring"
[[ ! -e $folder ]] || rmdir "$folder" 2>/dev/null || fail "$folder holds something else; name another folder"
mirror=${DEBIAN_MIRROR:-$(debian_mirror)}
[[ -n $mirror ]] || fail "apt knows no Debian mirror: run 'apt-get update', or set DEBIAN_MIRROR"

mkdir -p "$(dirname "$folder")"
work=$(mktemp -d "$folder.XXXXXX")
trap 'rm -rf "$work"' EXIT
mkdir -p "$work"/{lists/partial,cache/archives/partial,criu/root}
echo "deb [signed-by=$keyring] $mirror sid main" >"$work/sources.list"
: >"$work/status"
declare -ra private_apt=(
    apt-get -qq
    -o "Dir::Etc::SourceList=$work/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$work/lists" -o "Dir::State::status=$work/status" -o "Dir::Cache=$work/cache"
    -o Debug::NoLocking=1 -o "APT::Sandbox::User=$(id -un 2>/dev/null)"
)
"${private_apt[@]}" update >&2
"${private_apt[@]}" install --yes --download-only --no-install-recommends criu >&2
for package in "$work"/cache/archives/*.deb; do
    dpkg -x "$package" "$work/criu/root"
done

# Unstable's CRIU needs unstable's C library, so it starts through that library's own loader.
loader=$(cd "$work/criu" && find root/usr/lib -maxdepth 2 -type f -name 'ld-linux*.so.*' -print -quit)
cat >"$work/criu/criu" <<WRAPPER
#!/bin/sh
here=\${0%/*}
exec "\$here/$loader" --library-path "\$here/${loader%/*}" "\$here/root/usr/sbin/criu" "\$@"
WRAPPER
chmod 755 "$work/criu" "$work/criu/criu"
"$work/criu/criu" --version >&2 || fail "the unpacked CRIU does not start"
mv -T "$work/criu" "$folder"
echo "$folder/criu"
