//! Aliases for what was public in `pipes`.

use crate::freeze::Frozen;
use crate::pipes::capacity::{self, ShrunkPipe};
use serde::{Deserialize, Serialize};

#[deprecated(note = "the node shrinks and grows the job's pipes itself")]
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Shrunk(pub(crate) Vec<ShrunkPipe>);

impl Shrunk {
    pub fn shrink_all(job: &Frozen) -> Self {
        Self(capacity::shrink_all(job))
    }

    pub fn grow_back(&self) {
        capacity::grow_back(&self.0, |pid, fd| crate::process::borrow_fd(pid, fd).ok());
    }
}
