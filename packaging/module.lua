-- An Lmod module for the tarball. It lies at share/modulefiles/ckpt/VERSION.lua, and finds the rest from there.
-- A link to it from a site's own tree of modules works too.
local file = require("posix").realpath(myFileName())
local prefix = file:match("^(.*)/share/modulefiles/ckpt/[^/]*$")
if not prefix then
    LmodError("This module is a copy, which cannot find ckpt. Link to the one in ckpt's share/modulefiles instead.")
end

whatis("Name: ckpt")
whatis("Version: " .. myModuleVersion())
whatis("Description: MPI launcher that checkpoints and restarts unmodified programs")
help([[
Start a job with `ckpt run` in place of `mpiexec`, and go on from its last checkpoint with `restart`.
`ckpt doctor` checks the hosts. To have `mpiexec` and `mpirun` mean ckpt, put $CKPT_ROOT/lib/ckpt/bin first on PATH.
]])

setenv("CKPT_ROOT", prefix)
prepend_path("PATH", pathJoin(prefix, "bin"))
prepend_path("MANPATH", pathJoin(prefix, "share/man"))
prepend_path("CPATH", pathJoin(prefix, "include"))
