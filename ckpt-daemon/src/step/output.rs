//! Writes a step's output to its client's own descriptors, or to the files that its options name.
//!
//! Those files are the job's, so a restart rolls them back like any other.

use super::events::Event;
use crate::{
    job::{Job, OutputOptions},
    stdio::{
        pattern::{self, Origin},
        write::write_all,
    },
};
use anyhow::{Context, Result};
use ckpt_abi::message::{NodeId, Rank, Stream};
use crossbeam_channel::Sender;
use std::{
    collections::{HashMap, HashSet, hash_map::Entry},
    ffi::OsString,
    fs::File,
    io,
    os::{fd::AsFd, unix::ffi::OsStringExt},
    thread::{self, JoinHandle},
    time::Instant,
};

pub struct RankOutput {
    pub rank: Rank,
    pub node: NodeId,
    pub stream: Stream,
    pub bytes: Vec<u8>,
}

pub enum Text {
    Rank(RankOutput),
    /// A message of `ckpt`'s own, which keeps its place among the ranks' lines.
    Message(String),
}

pub struct Output {
    queue: Sender<Text>,
    thread: JoinHandle<()>,
}

struct Writer {
    options: OutputOptions,
    hosts: Vec<String>,
    began: Instant,
    files: HashMap<OsString, File>,
    /// The streams whose last output did not end a line.
    open_lines: HashSet<(Rank, Stream)>,
}

/// Makes or empties every rank's files before the step starts, as srun does.
pub fn empty_files(job: &Job) -> Result<()> {
    let patterns = [(Stream::Stdout, &job.output.stdout_file), (Stream::Stderr, &job.output.stderr_file)];
    let mut paths = HashSet::new();
    for (layout, node) in job.world.nodes.iter().zip(0..) {
        for &rank in &layout.ranks {
            let origin = |stream| Origin { rank, node, host: &layout.host, stream, seconds: 0 };
            paths.extend(
                patterns.iter().filter_map(|&(stream, file)| Some(pattern::expand(file.as_ref()?, origin(stream)))),
            );
        }
    }
    for path in paths.into_iter().map(OsString::from_vec) {
        File::create(&path).with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

impl Output {
    pub fn start(options: OutputOptions, hosts: Vec<String>, events: Sender<Event>) -> Self {
        let (queue, texts) = crossbeam_channel::unbounded();
        let mut writer =
            Writer { options, hosts, began: Instant::now(), files: HashMap::new(), open_lines: HashSet::new() };
        let thread = thread::spawn(move || {
            for text in texts {
                match text {
                    Text::Message(text) => drop(write_all(io::stderr().as_fd(), format!("ckpt: {text}\n").as_bytes())),
                    Text::Rank(output) => {
                        if let Err(error) = writer.write(&output) {
                            let _ = events.send(Event::WriteFailed(error));
                        }
                        let _ = events.send(Event::Written(output.node, output.bytes.len() as u64));
                    }
                }
            }
        });
        Self { queue, thread }
    }

    pub fn write(&self, text: Text) {
        // The thread lives for as long as the queue does.
        let _ = self.queue.send(text);
    }

    /// Waits until all is written.
    pub fn finish(self) {
        drop(self.queue);
        let _ = self.thread.join();
    }
}

impl Writer {
    fn write(&mut self, &RankOutput { rank, node, stream, ref bytes }: &RankOutput) -> Result<()> {
        let origin =
            Origin { rank, node, host: &self.hosts[node as usize], stream, seconds: self.began.elapsed().as_secs() };
        let is_mid_line = self.open_lines.remove(&(rank, stream));
        if !bytes.ends_with(b"\n") {
            self.open_lines.insert((rank, stream));
        }
        let tag = self.options.prepend.as_ref().map(|tag| pattern::expand(tag, origin));
        let tagged = tag.map(|tag| pattern::tag_lines(&tag, bytes, is_mid_line));
        let bytes = tagged.as_ref().unwrap_or(bytes);

        let goes_to_stdout = stream == Stream::Stdout || self.options.merge_stderr;
        let file = if goes_to_stdout { &self.options.stdout_file } else { &self.options.stderr_file };
        let Some(file) = file else {
            let written = if goes_to_stdout {
                write_all(io::stdout().as_fd(), bytes)
            } else {
                write_all(io::stderr().as_fd(), bytes)
            };
            return written.context("cannot write the ranks' output");
        };
        let path = OsString::from_vec(pattern::expand(file, origin));
        let failure = format!("cannot write {}", path.display());
        let file = match self.files.entry(path) {
            Entry::Occupied(entry) => entry.into_mut(),
            Entry::Vacant(entry) => {
                let file = File::create(entry.key()).context(failure.clone())?;
                entry.insert(file)
            }
        };
        write_all(file.as_fd(), bytes).context(failure)
    }
}
