//! A client's links to its step roots, which all go through one connection to its node's job root.

use super::events::Event;
use anyhow::{Context, Result};
use ckpt_abi::{
    call, frame,
    message::{NodeId, Rank},
    step::{self, FromClient, ToClient},
};
use crossbeam_channel::Sender;
use serde::Serialize;
use std::{
    collections::HashMap,
    io::{self, BufReader, Read},
    os::unix::net::UnixStream,
    path::Path,
    thread,
};

/// Its methods take indexes into the step's own nodes.
pub struct Connection {
    stream: UnixStream,
    job_nodes: Vec<NodeId>,
}

impl Connection {
    /// `job_nodes` has the job's number for each node of the step.
    pub fn open(scratch: &Path, job_nodes: Vec<NodeId>, events: Sender<Event>) -> Result<Self> {
        let connected = call::at_named_socket(scratch, step::SOCKET, |path| UnixStream::connect(path));
        let mut stream = connected.context("cannot reach the job root")?;
        stream.read_exact(&mut [0; call::GREETING.len()])?;
        let reader = BufReader::new(stream.try_clone()?);
        let step_nodes = job_nodes.iter().copied().zip(0..).collect();
        thread::spawn(move || {
            if let Err(error) = read_links(reader, &step_nodes, &events) {
                tracing::debug!("cannot read from the job root: {error}");
            }
            let _ = events.send(Event::JobEnded);
        });
        Ok(Self { stream, job_nodes })
    }

    pub fn send(&mut self, node: NodeId, message: &impl Serialize) -> io::Result<()> {
        let bytes = frame::encode(message)?.into();
        frame::write(&mut self.stream, &FromClient::Bytes(self.job_nodes[node as usize], bytes))
    }

    pub fn report_killed(&mut self, node: NodeId, rank: Rank) -> io::Result<()> {
        frame::write(&mut self.stream, &FromClient::RankKilled(self.job_nodes[node as usize], rank))
    }
}

fn read_links(mut reader: impl Read, step_nodes: &HashMap<NodeId, NodeId>, events: &Sender<Event>) -> io::Result<()> {
    let mut received = vec![Vec::new(); step_nodes.len()];
    while let Some((job_node, bytes)) = frame::read::<ToClient>(&mut reader)? {
        let node = *step_nodes.get(&job_node).ok_or(io::ErrorKind::InvalidData)?;
        let Some(bytes) = bytes else {
            let _ = events.send(Event::RootEnded(node));
            continue;
        };
        let pending: &mut Vec<u8> = &mut received[node as usize];
        pending.extend_from_slice(&bytes);
        while let Some(body) = frame::first_body(pending)? {
            let end = frame::HEADER_BYTES + body.len();
            let _ = events.send(Event::FromRoot(node, frame::from_bytes(body)?));
            pending.drain(..end);
        }
    }
    Ok(())
}
