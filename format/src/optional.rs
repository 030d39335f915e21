//! The records that a node's image has only if the job holds what they describe.

use crate::{Error, Record, corrections, descriptors, fabric, gpu, ipc, memory, threads};

/// A record with a stream of its own in a node's image. A missing stream stands for the default value.
pub trait OptionalRecord: Record + Default + PartialEq {
    /// The name of its stream.
    const STREAM: &'static str;
}

/// Decodes the bytes of a record, and drops the result.
pub type RecordCheck = fn(&[u8]) -> Result<(), Error>;

/// The stream of every [`OptionalRecord`], and the check of its bytes.
pub const OPTIONAL_RECORDS: [(&str, RecordCheck); 13] = [
    entry::<corrections::CorrectionsRecord>(),
    entry::<descriptors::InotifyRecord>(),
    entry::<descriptors::ProcFilesRecord>(),
    entry::<descriptors::TerminalsRecord>(),
    entry::<descriptors::TimersRecord>(),
    entry::<descriptors::UnixDatagramsRecord>(),
    entry::<fabric::FabricRecord>(),
    entry::<gpu::GpuRecord>(),
    entry::<ipc::PosixQueuesRecord>(),
    entry::<ipc::SystemVRecord>(),
    entry::<memory::HugePagesRecord>(),
    entry::<memory::SharedPagesRecord>(),
    entry::<threads::ThreadsRecord>(),
];

const fn entry<R: OptionalRecord>() -> (&'static str, RecordCheck) {
    (R::STREAM, |bytes| R::decode(bytes).map(drop))
}
