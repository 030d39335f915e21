//! The messages that the controller sends.

use super::{
    ANY, CONTROLLER, HEADER_BYTES, HELLO_VERSION_BITMAP, MULTIPART_PORT_DESC, MULTIPART_PORT_STATS, PortNumber,
    VERSION,
    flow_entry::{Action, FlowKey, Instructions, encode_actions, encode_match, put_element},
    kind,
};
use bytes::BufMut;

#[derive(Clone, Debug, PartialEq)]
pub enum ToSwitch {
    Hello,
    EchoReply {
        transaction: u32,
        data: Vec<u8>,
    },
    FeaturesRequest,
    PortsRequest,
    PortStatsRequest,
    /// The switch does all that came before this, and only then what comes after.
    Barrier,
    /// With `idle_seconds` other than 0, the switch removes the entry when it is unused, and reports its cookie.
    AddFlow {
        key: FlowKey,
        instructions: Instructions,
        cookie: u64,
        idle_seconds: u16,
    },
    DeleteFlow(FlowKey),
    /// Deletes the entries of all tables whose cookies agree with `cookie` in the bits of `mask`.
    DeleteFlows {
        cookie: u64,
        mask: u64,
    },
    /// Changes a group that sends each connection out of one of `ports`, by a hash, and skips ports that are down.
    Group {
        command: GroupCommand,
        id: u32,
        ports: Vec<PortNumber>,
    },
    PacketOut {
        ports: Vec<PortNumber>,
        frame: Vec<u8>,
    },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum GroupCommand {
    Add,
    Modify,
    Delete,
}

#[derive(Clone, Copy, PartialEq)]
enum FlowCommand {
    Add = 0,
    Delete = 3,
    DeleteStrict = 4,
}

impl ToSwitch {
    pub const DELETE_ALL_FLOWS: Self = Self::DeleteFlows { cookie: 0, mask: 0 };
    pub const DELETE_ALL_GROUPS: Self =
        Self::Group { command: GroupCommand::Delete, id: 0xffff_fffc, ports: Vec::new() };

    /// Adds an entry that stays until it is deleted.
    pub fn add_flow(key: FlowKey, instructions: Instructions) -> Self {
        Self::AddFlow { key, instructions, cookie: 0, idle_seconds: 0 }
    }

    /// Appends the message to `out`. One that is too long for its header to describe is left out.
    pub fn encode(&self, out: &mut Vec<u8>) {
        let mut body = Vec::new();
        let kind = self.encode_body(&mut body);
        let Ok(length) = u16::try_from(HEADER_BYTES + body.len()) else { return };
        out.put_slice(&[VERSION, kind]);
        out.put_u16(length);
        out.put_u32(if let Self::EchoReply { transaction, .. } = self { *transaction } else { 0 });
        out.put_slice(&body);
    }

    /// Returns the message's type.
    fn encode_body(&self, out: &mut Vec<u8>) -> u8 {
        match self {
            Self::Hello => {
                put_element(out, HELLO_VERSION_BITMAP, &(1u32 << VERSION).to_be_bytes());
                kind::HELLO
            }
            Self::EchoReply { data, .. } => {
                out.put_slice(data);
                kind::ECHO_REPLY
            }
            Self::FeaturesRequest => kind::FEATURES_REQUEST,
            Self::PortsRequest => {
                out.put_u16(MULTIPART_PORT_DESC);
                out.put_bytes(0, 6);
                kind::MULTIPART_REQUEST
            }
            Self::PortStatsRequest => {
                out.put_u16(MULTIPART_PORT_STATS);
                out.put_bytes(0, 6);
                out.put_u32(ANY);
                out.put_bytes(0, 4);
                kind::MULTIPART_REQUEST
            }
            Self::Barrier => kind::BARRIER_REQUEST,
            Self::AddFlow { key, instructions, cookie, idle_seconds } => {
                encode_flow_mod(FlowCommand::Add, key, *cookie, 0, *idle_seconds, out);
                instructions.encode(out);
                kind::FLOW_MOD
            }
            Self::DeleteFlow(key) => {
                encode_flow_mod(FlowCommand::DeleteStrict, key, 0, 0, 0, out);
                kind::FLOW_MOD
            }
            Self::DeleteFlows { cookie, mask } => {
                const ALL_TABLES: u8 = 0xff;
                encode_flow_mod(FlowCommand::Delete, &FlowKey::new(ALL_TABLES, 0, []), *cookie, *mask, 0, out);
                kind::FLOW_MOD
            }
            Self::Group { command, id, ports } => {
                encode_group_mod(*command, *id, ports, out);
                kind::GROUP_MOD
            }
            Self::PacketOut { ports, frame } => {
                let actions = encode_actions(&Vec::from_iter(ports.iter().copied().map(Action::Output)));
                out.put_u32(ANY);
                out.put_u32(CONTROLLER);
                out.put_u16(actions.len() as u16);
                out.put_bytes(0, 6);
                out.put_slice(&actions);
                out.put_slice(frame);
                kind::PACKET_OUT
            }
        }
    }
}

fn encode_flow_mod(command: FlowCommand, key: &FlowKey, cookie: u64, mask: u64, idle_seconds: u16, out: &mut Vec<u8>) {
    const SEND_FLOW_REMOVED: u16 = 1;
    const NO_HARD_TIMEOUT: u16 = 0;
    out.put_u64(cookie);
    out.put_u64(mask);
    out.put_slice(&[key.table, command as u8]);
    out.put_u16(idle_seconds);
    out.put_u16(NO_HARD_TIMEOUT);
    out.put_u16(key.priority);
    // These are the buffer, the port and the group.
    out.put_slice([ANY.to_be_bytes(); 3].as_flattened());
    out.put_u16(if idle_seconds == 0 { 0 } else { SEND_FLOW_REMOVED });
    out.put_bytes(0, 2);
    encode_match(&key.fields, out);
}

fn encode_group_mod(command: GroupCommand, id: u32, ports: &[PortNumber], out: &mut Vec<u8>) {
    const SELECT: u8 = 1;
    const WEIGHT: u16 = 1;
    out.put_u16(command as u16);
    out.put_slice(&[SELECT, 0]);
    out.put_u32(id);
    for &port in ports {
        let actions = encode_actions(&[Action::Output(port)]);
        out.put_u16(16 + actions.len() as u16);
        out.put_u16(WEIGHT);
        // The bucket watches its port, and no group.
        out.put_u32(port);
        out.put_u32(ANY);
        out.put_bytes(0, 4);
        out.put_slice(&actions);
    }
}
