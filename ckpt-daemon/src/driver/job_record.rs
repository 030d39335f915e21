//! Converts the supervisor's state of a job to and from the job record in a manifest.

use crate::job::SavedOutput;
use crate::supervisor::{
    job_state::{JobState, RankExits},
    round::schedule::Cost,
    stdin::{FileId, StdinPosition},
};
use anyhow::{Result, ensure};
use ckpt_abi::message::{Down, Exit, HubReply, Stream};
use ckpt_format::{
    Record,
    job::{self as stored, JobRecord, folders::JobFolders},
};
use ckpt_storage::Manifest;

pub fn encode(state: JobState, folders: Option<JobFolders>) -> Vec<u8> {
    to_record(state, folders).encode()
}

/// A record from a later release gives an error that has `ckpt_format::Error::Newer` in its chain.
pub fn decode(manifest: &Manifest) -> Result<(JobState, Option<JobFolders>)> {
    let mut record = JobRecord::decode(&manifest.job)?;
    let node_count = record.job.world.nodes.len();
    let has_one_host_per_image = record.places.len() == manifest.nodes.len();
    let are_nodes_known = record.places.keys().all(|&node| (node as usize) < node_count);
    // ssh would take such a name for an option.
    let are_names_safe = record.places.values().all(|host| !host.name.starts_with('-'));
    ensure!(has_one_host_per_image && are_nodes_known && are_names_safe, "its job record does not fit its images");
    let folders = record.folders.take();
    Ok((from_record(record), folders))
}

fn to_record(state: JobState, folders: Option<JobFolders>) -> JobRecord {
    let RankExits { ended, status, finalized } = state.exits;
    let ended = ended.into_iter().map(|(rank, exit)| (rank, exit_to_record(exit))).collect();
    let StdinPosition { file, offset, piped, whole, digest, is_replaced } = state.stdin;
    let file = file.map(|FileId { path, inode, contents }| stored::StdinFile { path, inode, contents });
    let SavedOutput { file_lengths, file_copies, redirected, open_lines } = state.output;
    let mut unsent = Vec::new();
    let mut relayed = Vec::new();
    for (nodes, message) in state.unsent {
        match message {
            Down::Relay { from, packet } => relayed.extend(nodes.into_iter().map(|to| (from, to, packet.clone()))),
            other => unsent.extend(message_to_record(other).map(|message| (nodes, message))),
        }
    }
    JobRecord {
        job: state.job.into(),
        settings: state.settings.into(),
        places: state.hosts.into_iter().map(|(node, host)| (node, host.into())).collect(),
        hub: state.hub.into(),
        ranks: stored::EndedRanks { ended, status, finalized },
        unsent,
        relayed,
        stdin: stored::StdinPosition { file, offset, piped, reached_end: whole, digest, is_replaced },
        output_files: file_lengths,
        file_copies,
        redirected,
        open_lines: open_lines.into_iter().map(|(rank, stream)| (rank, stream == Stream::Stderr)).collect(),
        folders,
        cost: state.cost.map(|Cost { pause, total, drain }| stored::Cost { pause, total, drain }),
    }
}

fn from_record(record: JobRecord) -> JobState {
    let stored::EndedRanks { ended, status, finalized } = record.ranks;
    let ended = ended.into_iter().map(|(rank, exit)| (rank, exit_from_record(exit))).collect();
    let stored::StdinPosition { file, offset, piped, reached_end, digest, is_replaced } = record.stdin;
    let file = file.map(|stored::StdinFile { path, inode, contents }| FileId { path, inode, contents });
    let stream = |is_stderr| if is_stderr { Stream::Stderr } else { Stream::Stdout };
    let open_lines = record.open_lines.into_iter().map(|(rank, is_stderr)| (rank, stream(is_stderr))).collect();
    let unsent = record.unsent.into_iter().map(|(nodes, message)| (nodes, message_from_record(message)));
    let relayed = record.relayed.into_iter().map(|(from, to, packet)| (vec![to], Down::Relay { from, packet }));
    JobState {
        job: record.job.into(),
        settings: record.settings.into(),
        hosts: record.places.into_iter().map(|(node, host)| (node, host.into())).collect(),
        hub: record.hub.into(),
        exits: RankExits { ended, status, finalized },
        unsent: unsent.chain(relayed).collect(),
        stdin: StdinPosition { file, offset, piped, whole: reached_end, digest, is_replaced },
        output: SavedOutput {
            file_lengths: record.output_files,
            file_copies: record.file_copies,
            redirected: record.redirected,
            open_lines,
        },
        cost: record.cost.map(|stored::Cost { pause, total, drain }| Cost { pause, total, drain }),
    }
}

fn exit_to_record(exit: Exit) -> stored::Exit {
    match exit {
        Exit::Code(code) => stored::Exit::Code(code),
        Exit::Signal(signal) => stored::Exit::Signal(signal),
    }
}

fn exit_from_record(exit: stored::Exit) -> Exit {
    match exit {
        stored::Exit::Code(code) => Exit::Code(code),
        stored::Exit::Signal(signal) => Exit::Signal(signal),
    }
}

/// A relayed packet has a field of its own.
fn message_to_record(message: Down) -> Option<stored::Down> {
    Some(match message {
        Down::Signal(signal) => stored::Down::Signal(signal),
        Down::Stdin(bytes) => stored::Down::Stdin(bytes),
        Down::StdinEnd => stored::Down::StdinEnd,
        Down::OutputAck(bytes) => stored::Down::OutputAck(bytes),
        Down::CheckpointOver { complete } => stored::Down::CheckpointOver { complete },
        Down::Hub(reply) => stored::Down::Hub(hub_reply_to_record(reply)),
        Down::Relay { .. } => return None,
    })
}

fn message_from_record(message: stored::Down) -> Down {
    match message {
        stored::Down::Signal(signal) => Down::Signal(signal),
        stored::Down::Stdin(bytes) => Down::Stdin(bytes),
        stored::Down::StdinEnd => Down::StdinEnd,
        stored::Down::OutputAck(bytes) => Down::OutputAck(bytes),
        stored::Down::CheckpointOver { complete } => Down::CheckpointOver { complete },
        stored::Down::Hub(reply) => Down::Hub(hub_reply_from_record(reply)),
    }
}

fn hub_reply_to_record(reply: HubReply) -> stored::HubReply {
    match reply {
        HubReply::BarrierOver { puts } => stored::HubReply::BarrierOver { puts },
        HubReply::FenceOver { ticket, data, serial } => stored::HubReply::FenceOver { ticket, data, serial },
        HubReply::Answer { ticket, value } => stored::HubReply::Answer { ticket, value },
        HubReply::Supply(rank) => stored::HubReply::Supply(rank),
        HubReply::Died(rank) => stored::HubReply::Died(rank),
    }
}

fn hub_reply_from_record(reply: stored::HubReply) -> HubReply {
    match reply {
        stored::HubReply::BarrierOver { puts } => HubReply::BarrierOver { puts },
        stored::HubReply::FenceOver { ticket, data, serial } => HubReply::FenceOver { ticket, data, serial },
        stored::HubReply::Answer { ticket, value } => HubReply::Answer { ticket, value },
        stored::HubReply::Supply(rank) => HubReply::Supply(rank),
        stored::HubReply::Died(rank) => HubReply::Died(rank),
    }
}

#[test]
fn packets_between_job_roots_are_in_the_checkpoint_in_their_order() {
    let relay = |to, byte| (vec![to], Down::Relay { from: 0, packet: vec![byte].into() });
    let mut state = JobState::new(Default::default(), Default::default(), Default::default());
    state.unsent = vec![relay(2, 7), (vec![0], Down::OutputAck(1)), relay(2, 3)];
    let record = JobRecord::decode(&encode(state.for_checkpoint(), None)).unwrap();
    assert_eq!(from_record(record).unsent, [relay(2, 7), relay(2, 3)]);
}
