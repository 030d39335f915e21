//! Aliases for what was public in `memory`.

use super::peers::Peers;
use crate::freeze::Frozen;
use crate::memory::{Buffer, save::MemoryCopy, tracking::WriteTracker};
use crate::parallel::run_beside;
use crate::resource::{MemoryBudget, SaveContext};
use anyhow::Result;
use ckpt_storage::ImageWriter;
use std::path::Path;

#[deprecated(note = "use the functions of the same names in `ckpt_lib::memory`")]
pub mod room {
    pub use crate::memory::{available_bytes, spare_bytes};
}

pub mod pages {
    use crate::memory::pages::{PageRun, extract_from_pagemaps};
    use anyhow::Result;
    use std::path::Path;

    #[deprecated(note = "renamed to `PageRun`")]
    pub type Run = PageRun;

    #[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
    pub fn discard_criu_copy(images: &Path, processes: usize) -> Result<()> {
        Ok(crate::criu::images::discard_pages(images, processes)?)
    }

    #[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
    pub fn take_over(images: &Path, pids: &[i32]) -> Result<Vec<PageRun>> {
        extract_from_pagemaps(images, pids)
    }
}

#[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
#[derive(Debug)]
pub struct Staged {
    copy: MemoryCopy,
    pub bytes: u64,
}

impl Staged {
    pub fn store(self, image: &ImageWriter, peers: &dyn Peers) -> Result<Buffer> {
        self.copy.store(&mut WriteTracker::default(), image, peers)
    }
}

#[deprecated(note = "use `ckpt_lib::node::RunningNode`")]
pub fn capture(
    job: &Frozen,
    images: &Path,
    dump: impl FnOnce() -> Result<()>,
    buffer: Buffer,
    image: &ImageWriter,
    peers: &dyn Peers,
) -> Result<Staged> {
    let context = SaveContext {
        job,
        image,
        criu_images: images,
        budget: &MemoryBudget::new(0),
        new_host: None,
        coordinator: peers,
    };
    let mut copy = MemoryCopy::new(buffer);
    copy.hide_from_criu(&mut WriteTracker::default(), &context)?;
    run_beside(dump, |dump_failed| copy.copy_large_areas(&context, dump_failed))?;
    copy.copy_the_rest(&context)?;
    Ok(Staged { bytes: copy.total_bytes(), copy })
}
