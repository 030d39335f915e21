//! Sending a moving node's bulk straight to its new host, which holds it in memory.
//!
//! The connections are encrypted. Pages are not compressed, as the new host must not spend the pause on expanding them.

mod receiver;
mod sender;

pub use receiver::PageReceiver;
pub use sender::PageSender;

use serde::{Deserialize, Serialize};

/// The name under which the image lists the pages that the new host has been sent, and is to fill in.
pub(super) const SENT_PAGES: &str = "pages";

/// A frame from the sender.
#[derive(Serialize, Deserialize)]
enum Request {
    /// This many bytes follow. They cross no multiple of the chunk size.
    Piece { pid: i32, address: u64, length: usize },
    /// Asks for a [`Reply`].
    Confirm,
}

/// Says that all pieces so far are in place, or why one is not.
type Reply = Result<(), String>;
