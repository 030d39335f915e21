//! The job root and the preloaded library, carried inside `ckpt`.
#![allow(unused)]
/// Writes both into `scratch`, under the names in `ckpt_link::paths`.
pub fn install(scratch: &std::path::Path) -> std::io::Result<()> {
    unimplemented!()
}
