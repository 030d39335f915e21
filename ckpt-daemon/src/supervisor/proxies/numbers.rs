//! The two numbers of a proxy, which differ only after a move.
//!
//! The driver knows a proxy by the number that it was started with. The session knows it by the node that it serves,
//! or by a *spare* number while it serves none: before a move has succeeded, or after one has replaced it.

use ckpt_abi::message::NodeId;
use std::collections::HashMap;

const FIRST_SPARE: NodeId = 1 << 31;

pub fn is_spare(number: NodeId) -> bool {
    number >= FIRST_SPARE
}

#[derive(Debug, Default)]
pub struct ProxyNumbers {
    spares_used: u32,
    for_driver: HashMap<NodeId, NodeId>,
    for_session: HashMap<NodeId, NodeId>,
}

impl ProxyNumbers {
    pub fn new_spare(&mut self) -> NodeId {
        self.spares_used += 1;
        FIRST_SPARE + self.spares_used - 1
    }

    pub fn for_driver(&self, number: NodeId) -> NodeId {
        self.for_driver.get(&number).copied().unwrap_or(number)
    }

    pub fn for_session(&self, number: NodeId) -> NodeId {
        self.for_session.get(&number).copied().unwrap_or(number)
    }

    /// Gives each of two proxies the number that the session had for the other.
    pub fn swap(&mut self, one: NodeId, other: NodeId) {
        for (session, driver) in [(one, self.for_driver(other)), (other, self.for_driver(one))] {
            self.for_driver.insert(session, driver);
            self.for_session.insert(driver, session);
        }
    }
}
