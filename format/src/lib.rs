//! Every record that `ckpt` stores, as plain, versioned data.
//!
//! This crate does no I/O and knows no live type. The crate that owns a live type converts it to and from its
//! record here, and checks what it reads. A live type can therefore change freely, while **a change here changes
//! what is in users' checkpoints**.
//!
//! | Record | Where it is stored |
//! |---|---|
//! | [`job::JobRecord`] | Inside the manifest |
//! | [`node::NodeRecord`], with its [`tcp::TcpRecord`] | The stream `node` of a node's image |
//! | [`files::FilesRecord`] | The stream `files/record` of a node's image |
//! | Those in [`OPTIONAL_RECORDS`] | A stream each of a node's image, if the job holds such a thing |
//! | [`undo::LogHead`] and [`undo::Note`] | The files `undo/EPOCH/nodeN` |
//! | [`journal::JournalEntry`] | The notes `files-JOURNAL-RUN` of a job that release 0.1.0 launched |
//! | [`finished::FinishedRecord`] | The note `finished` |
//! | [`contact::ContactRecord`] | Inside the lease |
//! | Those in [`store`] | The store's own files: manifests, indexes, packs and the lease |
//!
//! Each implements [`Record`], whose `decode` reads the version before anything else. A record from a later
//! release thus gives [`Error::Newer`], and never looks damaged.
//!
//! # Changing a record
//!
//! - **To rename** a field or variant, keep its stored key with `#[serde(rename)]`.
//! - **To add a field that earlier releases may ignore**, give it `#[serde(default)]`. The version stays.
//! - **Anything else raises the record's [`Record::VERSION`]**: a new variant, a changed meaning, or a field without
//!   which a restart would go wrong, such as the state of a new resource. Copy the old types, with their
//!   `impl Record`, into a submodule `v1` of the record's module. Then override [`Record::migrate`] to decode the
//!   old type and convert it.
//!
//! The records in `golden/` were written by past releases. They never change, and must always decode; its README
//! says what to do when one of the changes above makes their tests fail.

#![forbid(unsafe_code)]
#![warn(missing_docs)]

pub mod contact;
pub mod corrections;
pub mod descriptors;
mod envelope;
mod error;
pub mod fabric;
pub mod files;
pub mod finished;
pub mod gpu;
pub mod ipc;
pub mod job;
pub mod journal;
pub mod memory;
pub mod node;
mod optional;
mod record;
pub mod store;
pub mod tcp;
pub mod threads;
pub mod undo;

pub use error::{Error, check_version};
pub use optional::{OPTIONAL_RECORDS, OptionalRecord, RecordCheck};
pub use record::{Container, Record};

/// A rank in `MPI_COMM_WORLD`.
pub type Rank = u32;
/// The index of a node, which is one job root and its ranks.
pub type NodeId = u32;
