//! The messages that have arrived from other proxies and wait to be received.

use super::message::{Body, MeshMessage, RoundTag};
use anyhow::Result;
use ckpt_abi::message::NodeId;
use crossbeam_channel::Sender;
use std::{
    collections::{HashMap, VecDeque},
    sync::{Condvar, Mutex},
    time::Duration,
};

/// Each sender has two queues. Its replies come from its directory's thread, so its other messages can overtake them.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Queue {
    Replies,
    Others,
}

pub struct Inbox {
    queues: Mutex<HashMap<(NodeId, Queue), VecDeque<MeshMessage>>>,
    arrived: Condvar,
    /// Queries and parcels bypass the queues and go to the directory's thread.
    queries: Sender<MeshMessage>,
}

impl Inbox {
    pub fn new(queries: Sender<MeshMessage>) -> Self {
        Self { queues: Mutex::default(), arrived: Condvar::new(), queries }
    }

    pub fn deliver(&self, message: MeshMessage) {
        let queue = match message.body {
            Body::Query(_) | Body::Parcel(_) => {
                let _ = self.queries.send(message);
                return;
            }
            Body::Reply(_) => Queue::Replies,
            _ => Queue::Others,
        };
        self.queues.lock().unwrap().entry((message.from, queue)).or_default().push_back(message);
        self.arrived.notify_all();
    }

    /// Waits for the next message with `tag`. While there is none, it asks `keep_waiting` at least
    /// once in each `interval`, and returns `None` if that says no.
    pub fn take(
        &self,
        from: NodeId,
        queue: Queue,
        tag: RoundTag,
        interval: Duration,
        mut keep_waiting: impl FnMut() -> Result<bool>,
    ) -> Result<Option<Body>> {
        let mut queues = self.queues.lock().unwrap();
        loop {
            let messages = queues.entry((from, queue)).or_default();
            if let Some(position) = messages.iter().position(|message| message.tag == tag) {
                // Earlier messages belong to rounds that are over.
                messages.drain(..position);
                return Ok(messages.pop_front().map(|message| message.body));
            }
            if !keep_waiting()? {
                return Ok(None);
            }
            queues = self.arrived.wait_timeout(queues, interval).unwrap().0;
        }
    }
}
