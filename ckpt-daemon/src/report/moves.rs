//! The words for a move that has succeeded.

use super::wording;
use crate::protocol::command::{MoveOrder, Moved};
use crate::supervisor::notice::MoveSummary;
use bytesize::ByteSize;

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
