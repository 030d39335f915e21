#!/bin/bash
# Writes bindings.rs from the installed libfabric headers. On Debian it needs bindgen, libclang-dev and libfabric-dev.
# Later releases of libfabric only add to the ends of these structures, so the oldest headers at hand are the best.
set -euo pipefail
cd "$(dirname "$0")"

types=(fi_{info,cq_tagged_entry,cq_err_entry} fid_{fabric,domain,ep,av,cq,cntr,mr} fi_ops_{cm,msg,tagged,rma,atomic})
flags=(MSG TAGGED RMA ATOMIC READ WRITE SEND RECV MULTI_RECV DIRECTED_RECV SOURCE LOCAL_COMM REMOTE_COMM REMOTE_CQ_DATA PEEK CLAIM
    DISCARD COMPLETION SELECTIVE_COMPLETION INJECT CONTEXT CONTEXT2 ORDER_SAS MR_{VIRT_ADDR,ALLOCATED,PROV_KEY,ENDPOINT})
errors=(EAVAIL ETRUNC ETOOSMALL EOPBADSTATE)
values=(CLASS_{FABRIC,DOMAIN,EP,AV,CQ,CNTR,MR} ENABLE OPT_MIN_MULTI_RECV SOCKADDR_IN SOCKADDR_IN6)

any_of() { local IFS='|'; echo "($*)"; }

header=$(mktemp --suffix .h)
trap 'rm "$header"' EXIT
printf '#include <rdma/%s.h>\n' fabric fi_atomic fi_cm fi_errno fi_rma fi_tagged >"$header"

bindgen "$header" --output bindings.rs \
    --raw-line "// Made by generate-bindings.sh from the headers of libfabric $(pkg-config --modversion libfabric). Do not edit." \
    --allowlist-type "$(any_of "${types[@]}")" \
    --allowlist-var "FI_$(any_of "${flags[@]}" "${errors[@]}" "${values[@]}")" \
    --opaque-type 'fid_(eq|wait|poll|pep|stx|mc|nic|av_set)' --opaque-type 'fi_(eq|wait|poll|av_set|atomic|collective)_attr' \
    --blocklist-type iovec --raw-line 'use libc::iovec;' \
    --no-layout-tests --no-doc-comments --no-derive-debug --no-prepend-enum-name --with-derive-default \
    --ctypes-prefix libc
