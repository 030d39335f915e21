//! The words for the outcome of a move.

use super::{notices::failure_reason, wording};
use crate::protocol::command::{MoveOrder, Moved};
use crate::supervisor::notice::{MoveFailure, MoveSummary};
use bytesize::ByteSize;
use ckpt_storage::Location;

pub fn moved(summary: &MoveSummary) -> String {
    let MoveSummary { order: MoveOrder { from, to, .. }, ranks, copied_bytes, pause, total } = summary;
    let what = if ranks.is_empty() { "the job".into() } else { format!("ranks {}", wording::ranges(ranks)) };
    format!(
        "moved {what} from {from} to {to}: {} copied while the job ran, paused {:.2} s, total {:.2} s",
        ByteSize(*copied_bytes),
        pause.as_secs_f64(),
        total.as_secs_f64()
    )
}

pub fn for_scripts(summary: &MoveSummary) -> Moved {
    Moved {
        from: summary.order.from.clone(),
        to: summary.order.to.clone(),
        ranks: summary.ranks.clone(),
        copied_bytes: summary.copied_bytes,
        pause_seconds: summary.pause.as_secs_f64(),
        seconds: summary.total.as_secs_f64(),
    }
}

pub fn move_failed(failure: &MoveFailure, prefix: &Location) -> String {
    let MoveFailure { order: MoveOrder { from, to, .. }, reason, has_switched } = failure;
    let when = if *has_switched { format!(" after {to} had taken over") } else { String::new() };
    format!("the move from {from} to {to} failed{when}: {}", failure_reason(reason, prefix))
}
