//! The messages of OpenFlow 1.3 that the controller needs. No maintained crate has its groups and port statistics.

mod flow_entry;
mod from_switch;
#[cfg(test)]
mod tests;
mod to_switch;

pub use flow_entry::{Action, Field, FlowKey, Instructions};
pub use from_switch::{FromSwitch, PortDescription, message_length};
pub use to_switch::{GroupCommand, ToSwitch};

/// A switch's datapath id.
pub type SwitchId = u64;
pub type PortNumber = u32;
pub type Mac = [u8; 6];

/// The port that a packet came in by.
pub const IN_PORT: PortNumber = 0xffff_fff8;
pub const CONTROLLER: PortNumber = 0xffff_fffd;
/// The switch's own port. Open vSwitch gives it the bridge's name.
pub const LOCAL: PortNumber = 0xffff_fffe;
/// This stands for any port or group, and for no buffer.
const ANY: u32 = u32::MAX;

const VERSION: u8 = 4;
pub const HEADER_BYTES: usize = 8;

/// The numbers of the message types.
mod kind {
    pub const HELLO: u8 = 0;
    pub const ERROR: u8 = 1;
    pub const ECHO_REQUEST: u8 = 2;
    pub const ECHO_REPLY: u8 = 3;
    pub const FEATURES_REQUEST: u8 = 5;
    pub const FEATURES_REPLY: u8 = 6;
    pub const PACKET_IN: u8 = 10;
    pub const FLOW_REMOVED: u8 = 11;
    pub const PORT_STATUS: u8 = 12;
    pub const PACKET_OUT: u8 = 13;
    pub const FLOW_MOD: u8 = 14;
    pub const GROUP_MOD: u8 = 15;
    pub const MULTIPART_REQUEST: u8 = 18;
    pub const MULTIPART_REPLY: u8 = 19;
    pub const BARRIER_REQUEST: u8 = 20;
}

const HELLO_VERSION_BITMAP: u16 = 1;
const MULTIPART_PORT_STATS: u16 = 4;
const MULTIPART_PORT_DESC: u16 = 13;
/// The class of the match fields that the standard defines.
const OXM_BASIC: u16 = 0x8000;
