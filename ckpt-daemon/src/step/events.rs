//! What a step's client waits for. Each source has a thread, since a stdin or a pipe may block.

use anyhow::Result;
use ckpt_abi::{
    frame,
    message::{FromRoot, NodeId, STDIN_WINDOW},
    step::ToSpawnClient,
};
use crossbeam_channel::{Receiver, Sender};
use nix::sys::signal::{SigSet, Signal};
use std::{
    io::{self, Read},
    os::unix::net::UnixStream,
    thread,
};

/// The signals that go on to the ranks.
const SIGNALS: [Signal; 6] =
    [Signal::SIGINT, Signal::SIGTERM, Signal::SIGHUP, Signal::SIGQUIT, Signal::SIGUSR1, Signal::SIGUSR2];

/// A `NodeId` here is an index into the step's own nodes.
pub enum Event {
    FromRoot(NodeId, FromRoot),
    RootEnded(NodeId),
    /// The job root or the parent has closed its connection.
    JobEnded,
    /// No bytes mean the end.
    Stdin(Vec<u8>),
    Signal(Signal),
    /// This many bytes of a node's output have been written.
    Written(NodeId, u64),
    WriteFailed(anyhow::Error),
    FromParent(ToSpawnClient),
}

/// Call it before any other thread is started, so that all have the signals blocked.
pub fn watch_signals(events: Sender<Event>) -> Result<()> {
    let signals = SigSet::from_iter(SIGNALS);
    signals.thread_block()?;
    thread::spawn(move || while signals.wait().is_ok_and(|signal| events.send(Event::Signal(signal)).is_ok()) {});
    Ok(())
}

/// Reads stdin once, and again for each message on `wanted`.
pub fn read_stdin(events: Sender<Event>, wanted: Receiver<()>) {
    thread::spawn(move || {
        let mut buffer = vec![0; STDIN_WINDOW as usize];
        loop {
            let count = match io::stdin().read(&mut buffer) {
                Err(error) if error.kind() == io::ErrorKind::Interrupted => continue,
                result => result.unwrap_or(0),
            };
            if events.send(Event::Stdin(buffer[..count].to_vec())).is_err() || count == 0 || wanted.recv().is_err() {
                return;
            }
        }
    });
}

pub fn read_parent(mut parent: UnixStream, events: Sender<Event>) {
    thread::spawn(move || {
        while let Ok(Some(message)) = frame::read(&mut parent) {
            let _ = events.send(Event::FromParent(message));
        }
        let _ = events.send(Event::JobEnded);
    });
}
