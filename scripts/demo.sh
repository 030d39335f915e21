#!/usr/bin/env bash
# Builds ckpt and shows its main job: an MPI program runs, is checkpointed, killed and restarted,
# and reaches the same answer. Installs what is missing from Debian's packages; only that needs root.
#
# With CKPT_BIN set, shows that binary and builds nothing.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/common.sh

install_packages gcc libc6-dev mpich libmpich-dev
# shellcheck disable=SC2119 # the default folder
[[ -n ${HYDRA_CKPOINT_CRIU:-} ]] || install_criu
if [[ -n ${CKPT_BIN:-} ]]; then
    release=$(dirname "$(realpath "$CKPT_BIN")")
else
    install_compilers
    build_release
fi
PATH=$release:$PATH

work=$(mktemp -d)
launcher=
trap '[[ -z $launcher ]] || kill -KILL "$launcher" 2>/dev/null; rm -rf "$work"' EXIT
mpicc.mpich -O2 -o "$work/steps" tests/programs/steps.c
cd "$work"

show() {
    echo "\$ $*"
    "$@"
}

# Waits for the launcher to print this.
wait_for() {
    local deadline=$((SECONDS + 120))
    until grep -q "$1" first.log; do
        if ! kill -0 "$launcher" 2>/dev/null || ((SECONDS > deadline)); then
            fail "the job never printed '$1'. 'ckpt doctor' may know why"
        fi
        sleep 0.1
    done
}

say "An uninterrupted run, under MPICH's own launcher"
show mpiexec.mpich -n 4 ./steps --steps 6 | tee plain.log

say "The same program under ckpt: checkpointed after step 3, then killed"
# The program keeps exchanging messages at step 3 for as long as this link is there.
ln -s 3 gate
echo '$ ckpt run -n 4 ./steps --steps 6 &'
: >first.log
ckpt run -n 4 ./steps --steps 6 </dev/null > >(tee -a first.log) 2>&1 &
launcher=$!
disown
wait_for 'step 3 done'
show kill -USR1 "$launcher"
wait_for 'checkpoint 0 complete'
show kill -KILL "$launcher"
while kill -0 "$launcher" 2>/dev/null; do sleep 0.1; done
launcher=
rm gate
show ckpt list

say "Restarted from the checkpoint"
show restart --ckpoint-num 0 </dev/null | tee second.log

answer=$(grep '^checksum' plain.log)
grep -qx "$answer" second.log || fail "the restart did not reach $answer"
! grep -qx 'step 3 done' second.log || fail "the restart began again"
say "The restart went on from step 4, and reached the same $answer"
