//! The messages that the controller understands. Their parser accepts any bytes.

use super::{
    HEADER_BYTES, HELLO_VERSION_BITMAP, MULTIPART_PORT_DESC, MULTIPART_PORT_STATS, OXM_BASIC, PortNumber, SwitchId,
    VERSION, kind,
};
use bytes::{Buf, TryGetError};

const PORT_DESCRIPTION_BYTES: usize = 64;
const PORT_STATS_BYTES: usize = 112;
/// These are the type and the code of an error.
const FLOW_MOD_FAILED: u16 = 5;
const TABLE_FULL: u16 = 1;

#[derive(Clone, Debug, PartialEq)]
pub enum FromSwitch {
    Hello {
        speaks_our_version: bool,
    },
    /// The switch has refused a flow entry for lack of room.
    TableFull,
    Error {
        kind: u16,
        code: u16,
    },
    EchoRequest {
        transaction: u32,
        data: Vec<u8>,
    },
    Features(SwitchId),
    PacketIn {
        table: u8,
        port: PortNumber,
        frame: Vec<u8>,
    },
    FlowRemoved {
        cookie: u64,
    },
    /// Ports that the switch has listed, added or changed.
    Ports(Vec<PortDescription>),
    PortDeleted(PortNumber),
    /// How many bytes each port has sent.
    PortStats(Vec<(PortNumber, u64)>),
    /// A message of a type that the controller has no use for.
    Other,
}

#[derive(Clone, Debug, PartialEq)]
pub struct PortDescription {
    pub number: PortNumber,
    pub name: String,
    pub is_up: bool,
}

#[derive(Debug, PartialEq, thiserror::Error)]
pub enum Malformed {
    #[error("it is shorter than its type or its lengths require")]
    TooShort,
    #[error("it has the version number {0}, where OpenFlow 1.3 has {VERSION}")]
    Version(u8),
    #[error("it is a packet-in that names no port")]
    NoPort,
}

impl From<TryGetError> for Malformed {
    fn from(_: TryGetError) -> Self {
        Self::TooShort
    }
}

/// Reads the length of a whole message from its header. After an error, the next message cannot be found.
pub fn message_length(header: &[u8; HEADER_BYTES]) -> Result<usize, Malformed> {
    let length = usize::from(u16::from_be_bytes([header[2], header[3]]));
    if length < HEADER_BYTES { Err(Malformed::TooShort) } else { Ok(length) }
}

impl FromSwitch {
    /// Decodes one whole message.
    pub fn decode(mut bytes: &[u8]) -> Result<Self, Malformed> {
        let bytes = &mut bytes;
        let version = bytes.try_get_u8()?;
        let kind = bytes.try_get_u8()?;
        let _length = bytes.try_get_u16()?;
        let transaction = bytes.try_get_u32()?;
        Ok(match kind {
            kind::HELLO => Self::Hello { speaks_our_version: offers_our_version(version, bytes)? },
            _ if version != VERSION => return Err(Malformed::Version(version)),
            kind::ERROR => match [bytes.try_get_u16()?, bytes.try_get_u16()?] {
                [FLOW_MOD_FAILED, TABLE_FULL] => Self::TableFull,
                [kind, code] => Self::Error { kind, code },
            },
            kind::ECHO_REQUEST => Self::EchoRequest { transaction, data: bytes.to_vec() },
            kind::FEATURES_REPLY => Self::Features(bytes.try_get_u64()?),
            kind::PACKET_IN => decode_packet_in(bytes)?,
            kind::FLOW_REMOVED => Self::FlowRemoved { cookie: bytes.try_get_u64()? },
            kind::PORT_STATUS => decode_port_status(bytes)?,
            kind::MULTIPART_REPLY => decode_multipart(bytes)?,
            _ => Self::Other,
        })
    }
}

/// Without a bitmap of versions, a switch speaks those up to its header's.
fn offers_our_version(highest: u8, elements: &mut &[u8]) -> Result<bool, Malformed> {
    while !elements.is_empty() {
        let kind = elements.try_get_u16()?;
        let mut body = take_padded_body(elements)?;
        if kind == HELLO_VERSION_BITMAP {
            return Ok(body.try_get_u32()? & 1 << VERSION != 0);
        }
    }
    Ok(highest >= VERSION)
}

fn decode_packet_in(bytes: &mut &[u8]) -> Result<FromSwitch, Malformed> {
    const IN_PORT_FIELD: u8 = 0;
    let _buffer_length_and_reason = take(bytes, 7)?;
    let table = bytes.try_get_u8()?;
    let _cookie = bytes.try_get_u64()?;
    let _match_type = bytes.try_get_u16()?;
    let mut fields = take_padded_body(bytes)?;
    let _padding = take(bytes, 2)?;
    while !fields.is_empty() {
        let class = fields.try_get_u16()?;
        let number = fields.try_get_u8()? >> 1;
        let length = fields.try_get_u8()?;
        let mut value = take(&mut fields, length.into())?;
        if class == OXM_BASIC && number == IN_PORT_FIELD {
            return Ok(FromSwitch::PacketIn { table, port: value.try_get_u32()?, frame: bytes.to_vec() });
        }
    }
    Err(Malformed::NoPort)
}

fn decode_port_status(bytes: &mut &[u8]) -> Result<FromSwitch, Malformed> {
    const DELETED: u8 = 1;
    let reason = take(bytes, 8)?[0];
    let port = decode_port(take(bytes, PORT_DESCRIPTION_BYTES)?)?;
    Ok(if reason == DELETED { FromSwitch::PortDeleted(port.number) } else { FromSwitch::Ports(vec![port]) })
}

fn decode_multipart(bytes: &mut &[u8]) -> Result<FromSwitch, Malformed> {
    let kind = bytes.try_get_u16()?;
    let _flags_and_padding = take(bytes, 6)?;
    match kind {
        MULTIPART_PORT_DESC => {
            bytes.chunks(PORT_DESCRIPTION_BYTES).map(decode_port).collect::<Result<_, _>>().map(FromSwitch::Ports)
        }
        MULTIPART_PORT_STATS => {
            bytes.chunks(PORT_STATS_BYTES).map(decode_port_stats).collect::<Result<_, _>>().map(FromSwitch::PortStats)
        }
        _ => Ok(FromSwitch::Other),
    }
}

fn decode_port(mut bytes: &[u8]) -> Result<PortDescription, Malformed> {
    /// In the configuration this bit says that the port is switched off, and in the state that it has no link.
    const DOWN: u32 = 1;
    let number = bytes.try_get_u32()?;
    let _address = take(&mut bytes, 12)?;
    let name = take(&mut bytes, 16)?.split(|&byte| byte == 0).next().unwrap_or_default();
    let configuration = bytes.try_get_u32()?;
    let state = bytes.try_get_u32()?;
    Ok(PortDescription { number, name: name.escape_ascii().to_string(), is_up: (configuration | state) & DOWN == 0 })
}

fn decode_port_stats(mut bytes: &[u8]) -> Result<(PortNumber, u64), Malformed> {
    let port = bytes.try_get_u32()?;
    let _other_counters = take(&mut bytes, 28)?;
    Ok((port, bytes.try_get_u64()?))
}

/// Reads an element's length, which counts its type and itself, and then its body and padding.
fn take_padded_body<'a>(bytes: &mut &'a [u8]) -> Result<&'a [u8], Malformed> {
    let length = usize::from(bytes.try_get_u16()?);
    let body = take(bytes, length.checked_sub(4).ok_or(Malformed::TooShort)?)?;
    take(bytes, length.next_multiple_of(8) - length)?;
    Ok(body)
}

fn take<'a>(bytes: &mut &'a [u8], length: usize) -> Result<&'a [u8], Malformed> {
    bytes.split_off(..length).ok_or(Malformed::TooShort)
}
