#!/bin/bash
# Writes bindings.rs from the installed PMIx headers. On Debian it needs bindgen, libclang-dev and libpmix-dev.
# To use another of PMIx's names, add it to a list below and run this again.
set -euo pipefail
cd "$(dirname "$0")"

functions=(PMIx_server_{init,finalize,register_nspace,register_client,setup_fork,dmodex_request}
    PMIx_Notify_event PMIx_Error_string)
statuses=(SUCCESS OPERATION_SUCCEEDED ERR_{TIMEOUT,NOT_FOUND,NOT_SUPPORTED,DUPLICATE_KEY,PROC_TERM_WO_SYNC})
data_types=(BOOL STRING SIZE INT UINT16 UINT32 PROC INFO BYTE_OBJECT PERSIST DATA_ARRAY PROC_RANK)
values=(RANK_WILDCARD RANGE_LOCAL PERSIST_FIRST_READ)
keys=(SERVER_{NSPACE,RANK,TMPDIR} SYSTEM_TMPDIR HOSTNAME HOSTNAME_KEEP_FQDN TMPDIR NSDIR TDIR_RMCLEAN
    JOB_SIZE UNIV_SIZE MAX_PROCS JOB_NUM_APPS NODE_MAP PROC_MAP PROC_INFO_ARRAY RANK APPNUM LOCAL_RANK NODE_RANK NODEID
    EVENT_AFFECTED_PROC GROUP_{CONTEXT_ID,MEMBERSHIP,ENDPT_DATA} PERSISTENCE TIMEOUT WAIT HOST WDIR)

any_of() { local IFS='|'; echo "($*)"; }

# bindgen reads one header, and the functions are declared in two.
header=$(mktemp --suffix .h)
trap 'rm "$header"' EXIT
printf '#include <pmix.h>\n#include <pmix_server.h>\n' >"$header"

# shellcheck disable=SC2046 # pkg-config prints a list of flags.
bindgen "$header" --output bindings.rs \
    --raw-line "// Made by generate-bindings.sh from the headers of PMIx $(pkg-config --modversion pmix). Do not edit." \
    --allowlist-function "$(any_of "${functions[@]}")" \
    --allowlist-var "PMIX_$(any_of "${statuses[@]}" "${data_types[@]}" "${values[@]}" "${keys[@]}")" \
    --dynamic-loading Libpmix --dynamic-link-require-all \
    --no-layout-tests --no-doc-comments --no-derive-debug --no-prepend-enum-name \
    --size_t-is-usize --ctypes-prefix libc \
    -- $(pkg-config --cflags pmix)
