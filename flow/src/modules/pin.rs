//! The module that sends all of a primitive's traffic over one spine.

use super::{Module, Request};
use crate::topology::Path;

pub struct Pin {
    pub spine: String,
}

impl Module for Pin {
    fn chooses_per_flow(&self) -> bool {
        false
    }

    fn choose<'a>(&self, request: &Request<'a>) -> Option<&'a Path> {
        let crosses_spine = |path: &&Path| path.iter().any(|hop| request.topology.is_called(hop.switch, &self.spine));
        request.paths.iter().find(crosses_spine)
    }
}
