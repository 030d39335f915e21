//! The undo log: what each path was like just before the job first changed it in an epoch.
//!
//! An [`Epoch`] lasts from one checkpoint, launch or restart to the next. In each, every node writes a log of its own:
//!
//! ```text
//! head (512) | length (4) | note | check (8) | length (4) | note | check (8) | ...
//! ```
//!
//! The head is rewritten after each append, and says how long the log is at least. So a log that has lost its end is
//! told from one whose last append was cut short by a kill.

use crate::{Container, Error, NodeId, Record, files::PathBytes, store::NodeImage};
use serde::{Deserialize, Serialize};
use serde_bytes::ByteBuf;
use sha2::{Digest, Sha256};
use std::{fmt, str::FromStr};

/// The room that a [`LogHead`] takes at the start of a log.
pub const HEAD_BYTES: usize = 512;
/// The stream that holds the bytes of a [`KeptContents::Image`].
pub const CONTENTS_STREAM: &str = "contents";

/// A stretch of a job's life. Epochs sort by time.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Epoch {
    /// Counts the launches and restarts in the prefix.
    pub run: u64,
    /// What began the epoch.
    pub start: EpochStart,
}

/// What began an [`Epoch`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum EpochStart {
    /// A rollback began to change files. It notes them as the job would.
    Rollback,
    /// The ranks were about to run.
    Run,
    /// The job was frozen for the attempt at a checkpoint that has these numbers.
    Round {
        /// The generation of the attempt's lease.
        generation: u64,
        /// The attempt's number under that lease.
        serial: u64,
    },
}

/// Gives the name of the epoch's folder.
impl fmt::Display for Epoch {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.start {
            EpochStart::Rollback => write!(formatter, "{}-rollback", self.run),
            EpochStart::Run => write!(formatter, "{}-run", self.run),
            EpochStart::Round { generation, serial } => write!(formatter, "{}-{generation}-{serial}", self.run),
        }
    }
}

impl FromStr for Epoch {
    type Err = ();

    fn from_str(name: &str) -> Result<Self, ()> {
        let number = |text: &str| text.parse::<u64>().ok().filter(|&number| number < 1 << 53).ok_or(());
        let (run, start) = match name.split('-').collect::<Vec<_>>()[..] {
            [run, "rollback"] => (run, EpochStart::Rollback),
            [run, "run"] => (run, EpochStart::Run),
            [run, generation, serial] => {
                (run, EpochStart::Round { generation: number(generation)?, serial: number(serial)? })
            }
            _ => return Err(()),
        };
        let epoch = Self { run: number(run)?, start };
        // Only our own spelling is taken, so that no two names mean one epoch.
        if epoch.to_string() == name { Ok(epoch) } else { Err(()) }
    }
}

/// Where a run's files came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum RunOrigin {
    /// The job with this fingerprint was launched on the files as they were.
    Launch {
        /// A hash of the job's command line.
        job: u64,
    },
    /// The files were rolled back to the start of this epoch.
    Rollback(Epoch),
}

/// The start of one node's log of one epoch. Its version is that of the notes too.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct LogHead {
    /// The epoch that the log belongs to.
    pub epoch: Epoch,
    /// The node that wrote it.
    pub node: NodeId,
    /// How the epoch's run began.
    pub origin: RunOrigin,
    /// The low half of the boot ID of the host that wrote it.
    pub kernel: u64,
    /// A time at which the node was running, in nanoseconds since 1970. It is kept recent while a rollback to the
    /// launch could undo the user's later edit of a file that the job had only opened.
    pub alive: i64,
    /// How many bytes of notes were safe when the head was written.
    pub length: u64,
    /// On an object store, the number of earlier objects that the log has overflowed into.
    pub parts: u64,
    /// The job has made changes whose notes are not in the log, as the store would not take them.
    pub has_gap: bool,
    /// The job has run a program whose changes are not announced.
    pub has_unseen_program: bool,
    /// The epoch in which the node's run went on, whose log must therefore exist.
    pub next: Option<Epoch>,
}

impl Record for LogHead {
    const NAME: &'static str = "undo log";
    const VERSION: u32 = 1;
    const CONTAINER: Container = Container::Envelope(b"ckptundo");
}

impl LogHead {
    /// Encodes the head in [`HEAD_BYTES`], of which the last two give the length of the part that is used.
    pub fn encode_padded(&self) -> Vec<u8> {
        let mut bytes = self.encode();
        let length = bytes.len();
        assert!(length <= HEAD_BYTES - 2, "a head holds only a few numbers");
        bytes.resize(HEAD_BYTES - 2, 0);
        bytes.extend((length as u16).to_le_bytes());
        bytes
    }

    /// Reads the head at the start of `log`, and returns what follows it too.
    pub fn decode_padded(log: &[u8]) -> Result<(Self, &[u8]), Error> {
        let (padded, rest) = log.split_first_chunk::<HEAD_BYTES>().ok_or_else(|| malformed("it is cut short"))?;
        let length = u16::from_le_bytes([padded[HEAD_BYTES - 2], padded[HEAD_BYTES - 1]]);
        let head = padded.get(..length.into()).ok_or_else(|| malformed("its header is wrong"))?;
        Ok((Self::decode(head)?, rest))
    }
}

/// What the job was about to do to a path.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Intent {
    /// To make, remove or replace the name, or give its file another. The file itself stays as it is.
    Name,
    /// To change the mode or the times.
    Attributes,
    /// To open the file with `O_APPEND`.
    Append,
    /// To truncate the file, or open it in a way that can write anywhere.
    Rewrite,
}

/// The state of one path just before a change.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Note {
    /// The path, with no symbolic link before its last part.
    pub path: PathBytes,
    /// The note is only of the file, which has lost its name or is kept by a link. `path` is a name that it has had.
    pub is_of_kept_file: bool,
    /// The host's clock, in nanoseconds since 1970.
    pub time: i64,
    /// By how many nanoseconds the clock of the path's file system was ahead of the host's.
    #[serde(default)]
    pub clock_lead: i64,
    /// What the job was about to do.
    pub intent: Intent,
    /// What was at the path.
    pub before: Before,
    /// The file's bytes, if the change could destroy them and no earlier note of this log has them.
    pub contents: Option<KeptContents>,
    /// The file has been given a hard link among the epoch's kept files, named after its [`InodeKey`].
    pub is_linked: bool,
    /// If there are any, the note announces no change. It says that the file which had these keys has this one from
    /// now on, as after a reboot, in a copy of the job's folder, or when a rollback has made the file anew.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub former_keys: Vec<InodeKey>,
    /// The other name that the file was about to get.
    pub new_name: Option<PathBytes>,
}

impl Record for Note {
    const NAME: &'static str = "undo note";
    const VERSION: u32 = 1;
}

/// What was at a path.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum Before {
    /// Nothing.
    Absent,
    /// A file of any type.
    Present(Box<Status>),
    /// It could not be found out.
    Unknown,
}

/// What `statx` says of a file of any type.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Status {
    /// Which file it is.
    pub key: InodeKey,
    /// Its `st_mode`.
    pub mode: u32,
    /// How many names it has.
    pub links: u64,
    /// Its length in bytes.
    pub length: u64,
    /// The `atime`, in seconds and nanoseconds.
    pub accessed: (i64, i64),
    /// The `mtime`, in seconds and nanoseconds.
    pub modified: (i64, i64),
    /// The `ctime`, in seconds and nanoseconds.
    pub changed: (i64, i64),
    /// The target of a symbolic link.
    pub target: Option<ByteBuf>,
    /// The SHA-256 of the last bytes of a regular file.
    pub tail_sha256: Option<[u8; 32]>,
}

/// Identifies a file across its renames, and across the hosts that share it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct InodeKey {
    /// A hash of the boot ID and the device number, or of the mount point of a network file system.
    pub volume: u64,
    /// The inode number.
    pub inode: u64,
    /// The `btime` in nanoseconds, or 0 if there is none. It tells two files with one inode number apart.
    pub born: i64,
}

impl fmt::Display for InodeKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "{:x}-{:x}-{:x}", self.volume, self.inode, self.born)
    }
}

/// What has been kept of bytes that the job was about to overwrite or discard.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub enum KeptContents {
    /// The bytes themselves.
    Inline(ByteBuf),
    /// An image among the epoch's kept files, which has the bytes as its [`CONTENTS_STREAM`].
    Image(NodeImage),
    /// A digest of all the bytes, as the file is over the size limit.
    Digest([u8; 32]),
    /// Nothing, as the file is over the size limit. A rollback has cut it to this length, and left the rest as it was.
    CutTo(u64),
    /// Nothing, as every checkpoint that could need the bytes has them.
    InCheckpoints,
    /// Nothing, as the store would not take them.
    Lost,
}

const CHECK_BYTES: usize = 8;

impl Note {
    /// Adds the note to `pending`, which is to be appended to a log that holds `length` bytes of notes.
    pub fn append_to(&self, pending: &mut Vec<u8>, length: u64) {
        let offset = length + pending.len() as u64;
        let body = self.encode();
        let body_length = u32::try_from(body.len()).expect("a note holds two paths and a small file at most");
        pending.extend(body_length.to_le_bytes());
        pending.extend_from_slice(&body);
        pending.extend(check(offset, &body));
    }

    /// Reads all the notes of a log. Whatever is malformed past the head's `length` was never relied on.
    pub fn decode_all(bytes: &[u8], head: &LogHead) -> Result<Vec<Self>, Error> {
        let mut notes = Vec::new();
        let mut offset = 0;
        while let Some(body) = checked_body(bytes, offset) {
            notes.push(Self::decode(body)?);
            offset += size_of::<u32>() + body.len() + CHECK_BYTES;
        }
        if (bytes.len() as u64) < head.length {
            return Err(malformed("it is cut short"));
        }
        if (offset as u64) < head.length {
            return Err(malformed("a note fails its SHA-256 check"));
        }
        Ok(notes)
    }
}

fn checked_body(bytes: &[u8], offset: usize) -> Option<&[u8]> {
    let (length, rest) = bytes[offset..].split_first_chunk()?;
    let (body, rest) = rest.split_at_checked(u32::from_le_bytes(*length) as usize)?;
    (rest.first_chunk()? == &check(offset as u64, body)).then_some(body)
}

/// The check covers the note's place, so that notes cannot be lost from the middle of a log.
fn check(offset: u64, body: &[u8]) -> [u8; CHECK_BYTES] {
    let digest = Sha256::new().chain_update(offset.to_le_bytes()).chain_update(body).finalize();
    std::array::from_fn(|index| digest[index])
}

fn malformed(cause: &str) -> Error {
    Error::Malformed { record: LogHead::NAME, cause: cause.into() }
}

#[cfg(test)]
mod tests {
    use super::*;
    use proptest::prelude::*;

    const LAST: Epoch =
        Epoch { run: (1 << 53) - 1, start: EpochStart::Round { generation: (1 << 53) - 1, serial: (1 << 53) - 1 } };

    fn head(length: u64) -> LogHead {
        LogHead {
            epoch: LAST,
            node: NodeId::MAX,
            origin: RunOrigin::Rollback(LAST),
            kernel: u64::MAX,
            alive: i64::MAX,
            length,
            parts: u64::MAX,
            has_gap: true,
            has_unseen_program: true,
            next: Some(LAST),
        }
    }

    fn note(path: &str) -> Note {
        Note {
            path: ByteBuf::from(path),
            is_of_kept_file: false,
            time: 1,
            clock_lead: 0,
            intent: Intent::Name,
            before: Before::Absent,
            contents: None,
            is_linked: false,
            former_keys: Vec::new(),
            new_name: None,
        }
    }

    fn encode(notes: &[Note]) -> Vec<u8> {
        let mut bytes = Vec::new();
        notes.iter().for_each(|note| note.append_to(&mut bytes, 0));
        bytes
    }

    #[test]
    fn the_largest_head_fits_its_room() {
        let bytes = head(u64::MAX).encode_padded();
        assert_eq!(LogHead::decode_padded(&bytes).unwrap(), (head(u64::MAX), &[][..]));
    }

    #[test]
    fn epochs_sort_by_time_and_have_one_name_each() {
        let names = ["1-rollback", "1-run", "1-1-0", "1-1-10", "1-2-0", "2-rollback", "10-run"];
        let epochs = names.map(|name| name.parse::<Epoch>().unwrap());
        assert!(epochs.is_sorted());
        assert_eq!(epochs.map(|epoch| epoch.to_string()), names);
        for name in ["01-run", "1-+1-0", "1-1", "1-run.5f.tmp", ""] {
            assert_eq!(name.parse::<Epoch>(), Err(()), "{name}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: proptest::test_runner::RngSeed::Fixed(1), ..Default::default() })]

        #[test]
        fn any_cut_or_flipped_bit_of_what_was_safe_is_damage(
            paths in prop::collection::vec("/.{0,9}", 1..6),
            place: usize,
            bit in 0..8_u8,
        ) {
            let notes: Vec<Note> = paths.iter().map(|path| note(path)).collect();
            let mut bytes = encode(&notes);
            let head = head(bytes.len() as u64);
            let place = place % bytes.len();
            prop_assert_eq!(Note::decode_all(&bytes, &head).unwrap(), notes);
            prop_assert!(Note::decode_all(&bytes[..place], &head).is_err());
            bytes[place] ^= 1 << bit;
            prop_assert!(Note::decode_all(&bytes, &head).is_err());
        }

        #[test]
        fn an_append_that_was_cut_short_is_not(paths in prop::collection::vec("/.{0,9}", 2..6), cut: usize) {
            let notes: Vec<Note> = paths.iter().map(|path| note(path)).collect();
            let safe = encode(&notes[..1]).len();
            let bytes = encode(&notes);
            let found = Note::decode_all(&bytes[..safe + cut % (bytes.len() - safe)], &head(safe as u64)).unwrap();
            prop_assert!(!found.is_empty() && notes.starts_with(&found));
        }
    }
}
