//! The records of `ckpt-format` as streams of a node's image.

pub use crate::compat::record::*;

use anyhow::Result;
use ckpt_abi::frame;
use ckpt_format::{OPTIONAL_RECORDS, OptionalRecord, Record};
use ckpt_storage::{ImageReader, ImageWriter};
use serde::{Serialize, de::DeserializeOwned};

/// Stores `record` as `stream`.
pub fn write(image: &ImageWriter, stream: &str, record: &impl Record) -> Result<()> {
    Ok(image.put(stream, 0, &record.encode())?)
}

/// Reads the record in `stream`. One from a later release fails with [`ckpt_format::Error::Newer`].
pub fn read<R: Record>(image: &ImageReader, stream: &str) -> Result<R> {
    Ok(R::decode(&image.read_all(stream)?)?)
}

/// Stores `record` in its own stream, unless it has the default value.
pub(crate) fn write_optional<R: OptionalRecord>(image: &ImageWriter, record: R) -> Result<()> {
    if record == R::default() { Ok(()) } else { write(image, R::STREAM, &record) }
}

/// Reads what [`write_optional`] has stored.
pub(crate) fn read_optional<R: OptionalRecord>(image: &ImageReader) -> Result<R> {
    if image.streams().contains(&R::STREAM) { read(image, R::STREAM) } else { Ok(R::default()) }
}

/// Decodes every optional record that the image has.
pub(crate) fn check_optional(image: &ImageReader) -> Result<()> {
    let streams = image.streams();
    for (stream, check) in OPTIONAL_RECORDS.iter().filter(|(stream, _)| streams.contains(stream)) {
        check(&image.read_all(stream)?)?;
    }
    Ok(())
}

/// Stores what only the new host of a move needs. No such image is ever part of a checkpoint, so this has no version.
pub(crate) fn write_for_move(image: &ImageWriter, name: &str, value: &impl Serialize) -> Result<()> {
    Ok(image.put(&format!("move/{name}"), 0, &frame::to_bytes(value)?)?)
}

/// Reads what [`write_for_move`] has stored.
pub(crate) fn read_for_move<T: DeserializeOwned>(image: &ImageReader, name: &str) -> Result<T> {
    Ok(frame::from_bytes(&image.read_all(&format!("move/{name}"))?)?)
}
