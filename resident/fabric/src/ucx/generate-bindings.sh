#!/bin/bash
# Writes bindings.rs from the installed UCX headers. On Debian it needs bindgen, libclang-dev and libucx-dev.
set -euo pipefail
cd "$(dirname "$0")"

types=(ucp_{params,worker_attr,dt_iov,ep_params,request_param,am_handler_param,generic_dt_ops,am_callback,send_callback}_t
    ucp_{feature,params_field,dt_type,op_attr_t})

any_of() { local IFS='|'; echo "($*)"; }

header=$(mktemp --suffix .h)
trap 'rm "$header"' EXIT
echo '#include <ucp/api/ucp.h>' >"$header"

bindgen "$header" --output bindings.rs \
    --raw-line "// Made by generate-bindings.sh from the headers of UCX $(pkg-config --modversion ucx). Do not edit." \
    --allowlist-type "$(any_of "${types[@]}")" --opaque-type sockaddr \
    --no-layout-tests --no-doc-comments --no-derive-debug --no-prepend-enum-name --ctypes-prefix libc
