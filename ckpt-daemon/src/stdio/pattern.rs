//! Hydra's patterns for output files and line tags.

use ckpt_abi::message::{NodeId, Rank, Stream};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt};

/// Where some output came from.
#[derive(Clone, Copy, Debug)]
pub struct Origin<'a> {
    pub rank: Rank,
    pub node: NodeId,
    pub host: &'a str,
    pub stream: Stream,
    pub seconds: u64,
}

/// A `%` before any other letter stands for itself.
pub fn expand(pattern: &OsStr, origin: Origin<'_>) -> Vec<u8> {
    let mut text = Vec::new();
    let mut rest = pattern.as_bytes();
    while let [first, tail @ ..] = rest {
        let field = match rest {
            [b'%', b'r', ..] => origin.rank.to_string(),
            [b'%', width @ b'1'..=b'9', b'r', ..] => {
                rest = tail;
                format!("{:01$}", origin.rank, usize::from(width - b'0'))
            }
            [b'%', b'g', ..] => "0".into(),
            [b'%', b'p', ..] => origin.node.to_string(),
            [b'%', b'h', ..] => origin.host.into(),
            [b'%', b't', ..] => origin.seconds.to_string(),
            [b'%', b's', ..] => if origin.stream == Stream::Stdout { "stdout" } else { "stderr" }.into(),
            [b'%', b'%', ..] => "%".into(),
            _ => {
                text.push(*first);
                rest = tail;
                continue;
            }
        };
        text.extend(field.bytes());
        rest = &rest[2..];
    }
    text
}

/// Puts `tag` before each line of `bytes`, but for one that earlier output has begun.
pub fn tag_lines(tag: &[u8], bytes: &[u8], mid_line: bool) -> Vec<u8> {
    let mut tagged = Vec::with_capacity(bytes.len() + tag.len());
    for (index, line) in bytes.split_inclusive(|&byte| byte == b'\n').enumerate() {
        if index > 0 || !mid_line {
            tagged.extend_from_slice(tag);
        }
        tagged.extend_from_slice(line);
    }
    tagged
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn fields_are_filled_in_and_the_rest_is_kept() {
        let origin = Origin { rank: 7, node: 2, host: "%r", stream: Stream::Stderr, seconds: 15 };
        let expanded = expand(OsStr::from_bytes(b"%r.%g.%p.%h.%t.%s.%%r.%x.\xff%"), origin);
        assert_eq!(expanded, b"7.0.2.%r.15.stderr.%r.%x.\xff%");
        assert_eq!(expand("%3r.%3x".as_ref(), origin), b"007.%3x");
    }

    #[test]
    fn a_line_is_tagged_once() {
        assert_eq!(tag_lines(b"> ", b"a\n\nb", false), b"> a\n> \n> b");
        assert_eq!(tag_lines(b"> ", b"c\nd\n", true), b"c\n> d\n");
    }
}
