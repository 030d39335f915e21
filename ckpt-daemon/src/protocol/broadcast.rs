//! Spreads a long message that many proxies get down a tree of them, so that the launcher sends it only a few times.
//!
//! The launcher sends each receiver the message's number. A proxy then asks its *parent* for the bytes, which asks its
//! own if it lacks them. The first proxies to connect have no parent, and ask the launcher. So does one whose parent
//! fails, which thus costs only time.

/// How many proxies ask the launcher, and how many ask each proxy. A job with no more nodes has no broadcasts.
pub const FAN_OUT: usize = 16;
/// A message of up to this many bytes is sent to each proxy.
pub const MAX_DIRECT_BYTES: usize = 1 << 10;

/// Counts a session's broadcasts.
pub type BroadcastId = u64;

/// The parent of the proxy that was the `index`th to connect, by the same count.
pub fn parent_of(index: usize) -> Option<usize> {
    (index / FAN_OUT).checked_sub(1)
}
