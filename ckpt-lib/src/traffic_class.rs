//! The DSCP bits of this process's connections to other proxies, by which switches can route them apart.

use socket2::SockRef;
use std::{os::fd::AsFd, sync::OnceLock};

static CLASS: OnceLock<u8> = OnceLock::new();

/// Sets the value of `IP_TOS` and `IPV6_TCLASS` that [`apply`] gives. Only the first call counts.
pub fn set(class: u8) {
    CLASS.get_or_init(|| class);
}

/// Gives the class to `socket`, if one has been set.
pub fn apply(socket: &impl AsFd) {
    let Some(&class) = CLASS.get() else { return };
    let socket = SockRef::from(socket);
    // An IPv6 socket may carry either family, and an IPv4 one refuses the second option.
    let _ = socket.set_tos_v4(class.into());
    let _ = socket.set_tclass_v6(class.into());
}
