//! Frames messages on a byte stream. A frame is a 32-bit little-endian length, and then that many bytes of CBOR.
//!
//! CBOR names its fields, so a reader skips those that a later release has added.

use serde::{Serialize, de::DeserializeOwned};
use std::io::{self, Read, Write};

/// The size of the length field.
pub const HEADER_BYTES: usize = 4;
/// A frame with a longer body than this is refused before anything is allocated for it.
pub const MAX_BYTES: usize = 1 << 30;

/// Encodes `value` as CBOR, with no length before it.
pub fn to_bytes<T: Serialize>(value: &T) -> io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    ciborium::into_writer(value, &mut bytes).map_err(invalid)?;
    Ok(bytes)
}

/// Decodes what [`to_bytes`] has encoded.
pub fn from_bytes<T: DeserializeOwned>(bytes: &[u8]) -> io::Result<T> {
    ciborium::from_reader(bytes).map_err(invalid)
}

/// Encodes `message` as one whole frame.
pub fn encode<T: Serialize>(message: &T) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; HEADER_BYTES];
    ciborium::into_writer(message, &mut frame).map_err(invalid)?;
    let length = within_limit(frame.len() - HEADER_BYTES)? as u32;
    frame[..HEADER_BYTES].copy_from_slice(&length.to_le_bytes());
    Ok(frame)
}

/// Returns how many bytes follow `header`.
pub fn body_length(header: [u8; HEADER_BYTES]) -> io::Result<usize> {
    within_limit(u32::from_le_bytes(header) as usize)
}

/// Returns the body of the frame that `bytes` start with, if all of it is there.
pub fn first_body(bytes: &[u8]) -> io::Result<Option<&[u8]>> {
    let Some((&header, rest)) = bytes.split_first_chunk() else { return Ok(None) };
    Ok(rest.get(..body_length(header)?))
}

/// Writes one frame.
pub fn write<T: Serialize>(stream: &mut impl Write, message: &T) -> io::Result<()> {
    stream.write_all(&encode(message)?)
}

/// Reads one frame. It returns `None` if the stream ends between frames.
pub fn read<T: DeserializeOwned>(stream: &mut impl Read) -> io::Result<Option<T>> {
    let mut header = Vec::with_capacity(HEADER_BYTES);
    if stream.take(HEADER_BYTES as u64).read_to_end(&mut header)? == 0 {
        return Ok(None);
    }
    let header = header.try_into().map_err(|_| io::ErrorKind::UnexpectedEof)?;
    let length = body_length(header)?;
    // The buffer grows as bytes arrive, so that a false length costs nothing.
    let mut body = Vec::with_capacity(length.min(1 << 19));
    if stream.take(length as u64).read_to_end(&mut body)? < length {
        return Err(io::ErrorKind::UnexpectedEof.into());
    }
    from_bytes(&body).map(Some)
}

fn within_limit(length: usize) -> io::Result<usize> {
    if length > MAX_BYTES {
        return Err(invalid(format!("a message of {length} bytes is over the limit of {MAX_BYTES}")));
    }
    Ok(length)
}

fn invalid(cause: impl ToString) -> io::Error {
    io::Error::new(io::ErrorKind::InvalidData, cause.to_string())
}
