//! Puts what happens into words and pictures for the user. The supervisor itself has no words.

pub mod bar;
pub mod event_log;
pub mod logging;
mod moves;
pub mod notices;
pub mod problems;
mod resuming;
pub mod status;
pub mod stdout;
pub mod wording;
