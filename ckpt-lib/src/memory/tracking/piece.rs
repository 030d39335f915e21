//! What is known of one piece of memory, and whether it is worth watching.

use ckpt_storage::ChunkName;
use std::ops::Range;

/// A sample is this many bytes from each of two places.
pub const SAMPLE_BYTES: usize = 32;
/// A piece that keeps being written while it is watched is left alone for at most this many rounds.
const LONGEST_BACKOFF: u8 = 31;

pub type Sample = [[u8; SAMPLE_BYTES]; 2];

#[derive(Debug, Default)]
pub struct Piece {
    pub range: Range<u64>,
    /// This is set only while the piece is watched.
    contents: Option<ChunkName>,
    /// The kernel was told to watch it, and it has been found clean at each look since.
    is_watched: bool,
    /// Its last two samples were equal. Only speed depends on that.
    is_quiet: bool,
    sample: Option<Sample>,
    /// For how many more rounds it does not count as quiet.
    rounds_to_wait: u8,
    /// What `rounds_to_wait` becomes if it is written although it was quiet.
    backoff: u8,
}

impl Piece {
    pub fn new(range: Range<u64>) -> Self {
        Self { range, ..Self::default() }
    }

    pub fn contents(&self) -> Option<ChunkName> {
        self.contents
    }

    pub fn is_watched(&self) -> bool {
        self.is_watched
    }

    pub fn is_quiet(&self) -> bool {
        self.is_quiet
    }

    pub fn length(&self) -> u64 {
        self.range.end - self.range.start
    }

    /// Where its sample is taken.
    pub fn sample_addresses(&self) -> [u64; 2] {
        [1, 2].map(|thirds| self.range.start + self.length() * thirds / 3)
    }

    pub fn note_watched(&mut self) {
        self.is_watched = true;
    }

    pub fn note_contents(&mut self, name: ChunkName) {
        self.contents = self.is_watched.then_some(name);
    }

    /// The kernel does not vouch for it.
    pub fn note_unclean(&mut self) {
        self.contents = None;
        // A program may write the same values again and again, which no sample shows.
        if std::mem::take(&mut self.is_watched) && std::mem::take(&mut self.is_quiet) {
            self.rounds_to_wait = self.backoff;
            self.backoff = LONGEST_BACKOFF.min(2 * self.backoff + 1);
        }
    }

    /// It has been watched and clean since the last round.
    pub fn note_clean_round(&mut self) {
        self.backoff = 0;
    }

    pub fn note_sample(&mut self, sample: Sample) {
        let is_unchanged = self.sample.replace(sample) == Some(sample);
        self.is_quiet = is_unchanged && self.rounds_to_wait == 0;
        self.rounds_to_wait = self.rounds_to_wait.saturating_sub(1);
    }
}

#[test]
fn a_piece_that_is_rewritten_with_the_same_values_is_watched_ever_less_often() {
    let mut piece = Piece::new(0..4096);
    let is_watched_in_round = |_: &u32| {
        piece.note_unclean();
        piece.note_sample(Sample::default());
        piece.is_watched = piece.is_quiet;
        piece.is_watched
    };
    assert_eq!(Vec::from_iter((0..100).filter(is_watched_in_round)), [1, 2, 4, 8, 16, 32, 64, 96]);
}
