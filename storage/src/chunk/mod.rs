//! The work that is done on every byte: hashing, transposing and compressing one chunk.

mod codec;
mod digest;
mod name;
mod planes;
mod sample;

pub(crate) use codec::{STORED_LIMIT, decode, encode};
pub use digest::Digest;
pub use name::{ChunkName, HashedChunk};

/// Whether `data` is all zeros. It stops at the first page that is not, so it costs next to nothing on other data.
pub fn is_zero(data: &[u8]) -> bool {
    static ZEROS: [u8; 4096] = [0; 4096];
    data.chunks(ZEROS.len()).all(|page| *page == ZEROS[..page.len()])
}
