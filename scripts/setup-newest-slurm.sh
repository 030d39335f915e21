#!/usr/bin/env bash
# Unpacks the Slurm of Debian's testing suite, with the libraries that it needs, into a folder, unless it is there.
# Usage: scripts/setup-newest-slurm.sh FOLDER
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

readonly folder=${1:?needs a folder} suite=forky
[[ ! -d $folder/programs ]] || exit 0

say "Unpacking the newest Slurm"
install_packages patchelf
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
use_suite "$work" "$suite"
apt-get "${private[@]}" -o Dir::State::status=/dev/null install --yes --download-only --no-install-recommends \
    slurmctld slurmd slurm-client >/dev/null
rm -rf "$folder"
mkdir -p "$folder/programs.partial"
for package in "$work/$suite"/cache/archives/*.deb; do
    dpkg-deb --extract "$package" "$folder"
done

# Slurm starts its programs by path and passes its environment on to jobs, so each program names its own C library.
readonly libraries=$folder/usr/lib/x86_64-linux-gnu
for name in bin/{sbatch,scancel,scontrol,sinfo,squeue,srun} sbin/{slurmctld,slurmd,slurmstepd}; do
    copy=$folder/programs.partial/${name#*/}
    cp "$folder/usr/$name"* "$copy"
    patchelf --set-interpreter "$libraries/ld-linux-x86-64.so.2" "$copy"
    patchelf --force-rpath --set-rpath "$libraries:$libraries/slurm-wlm" "$copy"
done
# A library's own search path would lead to this machine's Slurm.
find "$libraries/slurm-wlm" -type f -name '*.so' -exec patchelf --remove-rpath {} +
mv "$folder/programs.partial" "$folder/programs"
