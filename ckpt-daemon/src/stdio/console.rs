//! The launcher's stdout and stderr: the job's output, our messages and the progress bar.

use super::redirected::RedirectedFile;
use super::write::write_all;
use crate::report::bar;
use crate::sys::blocking_queue::BlockingQueue;
use bytesize::ByteSize;
use indicatif::ProgressBar;
use nix::sys::stat::fstat;
use std::{
    io::{self, IsTerminal},
    os::fd::{AsFd, BorrowedFd},
    time::{Duration, Instant},
};

/// Shorter work gets no bar.
const BAR_AFTER: Duration = Duration::from_secs(1);
/// In a log, long work gets a line this often.
const LINE_EVERY: Duration = Duration::from_secs(30);

/// The state of a queue that writes to stdout or stderr.
#[derive(Default)]
pub struct Screen {
    bar: Option<ProgressBar>,
    /// The regular file behind the stream, once a job that takes checkpoints writes to it.
    pub redirected: Option<RedirectedFile>,
}

impl Screen {
    /// Writes bytes that a rank has printed.
    pub fn write_output(&mut self, to: impl AsFd, bytes: &[u8]) -> io::Result<()> {
        match &mut self.redirected {
            Some(file) => file.write(to.as_fd(), bytes),
            None => self.write(to, bytes),
        }
    }

    /// No rank writes after this.
    pub fn close(&mut self) {
        if let Some(file) = &mut self.redirected {
            file.close();
        }
    }

    pub fn write(&self, to: impl AsFd, bytes: &[u8]) -> io::Result<()> {
        match &self.bar {
            Some(bar) => bar.suspend(|| write_all(to.as_fd(), bytes)),
            None => write_all(to.as_fd(), bytes),
        }
    }
}

#[derive(Clone)]
pub struct Console {
    pub stdout: BlockingQueue<Screen>,
    pub stderr: BlockingQueue<Screen>,
    /// Both streams go to one file, and so share one queue.
    pub is_one_file: bool,
    quiet: bool,
}

impl Console {
    pub fn new(quiet: bool) -> Self {
        let identity = |fd: BorrowedFd<'_>| fstat(fd).ok().map(|stat| (stat.st_dev, stat.st_ino));
        let stderr = BlockingQueue::new(Screen::default());
        // One queue for one file keeps lines whole and in order.
        // Two queues for two files keep a blocked stdout from silencing our messages.
        let is_one_file = identity(io::stdout().as_fd()) == identity(io::stderr().as_fd());
        let stdout = if is_one_file { stderr.clone() } else { BlockingQueue::new(Screen::default()) };
        Self { stdout, stderr, is_one_file, quiet }
    }

    /// Prints a message, unless `--quiet` was given.
    pub fn say(&self, text: impl AsRef<str>) {
        if !self.quiet {
            self.warn(text);
        }
    }

    /// Prints a message, even under `--quiet`.
    pub fn warn(&self, text: impl AsRef<str>) {
        let line = format!("ckpt: {}\n", text.as_ref());
        self.stderr.push(move |screen| {
            // There is nowhere to report that this has failed.
            let _ = screen.write(io::stderr(), line.as_bytes());
        });
    }

    /// Prints our own text on stdout. It is made on the queue, where that may block.
    pub fn print(&self, text: impl FnOnce() -> String + Send + 'static) {
        self.stdout.push(move |screen| {
            let _ = screen.write(io::stdout(), text().as_bytes());
        });
    }

    /// Starts to show how far `task` has got, should it take long.
    pub fn progress(&self, task: String) -> Progress {
        let terminal = io::stderr().is_terminal() && std::env::var_os("TERM").is_some_and(|term| term != "dumb");
        let due = Instant::now() + if terminal { BAR_AFTER } else { LINE_EVERY };
        Progress { console: self.clone(), task, terminal, due }
    }
}

/// Shows a long task as a bar on a terminal, or as a line from time to time. The bar goes when this is dropped.
pub struct Progress {
    console: Console,
    task: String,
    terminal: bool,
    due: Instant,
}

impl Progress {
    pub fn show(&mut self, doing: &'static str, bytes: u64, expected: u64, now: Instant) {
        if now < self.due || self.console.quiet {
            return;
        }
        let task = self.task.clone();
        // Files come on top of the memory that is expected, so the work may go on past it.
        let total = Some(expected).filter(|&expected| bytes < expected - expected / 50);
        if !self.terminal {
            self.due = now + LINE_EVERY;
            let rest = total.map_or("so far".into(), |total| format!("of about {}", ByteSize(total)));
            return self.console.say(format!("still at {task}: {doing}, {} {rest}", ByteSize(bytes)));
        }
        self.console.stderr.push(move |screen| {
            let bar = screen.bar.get_or_insert_with(|| bar::bytes(task, expected));
            bar::update_bytes(bar, bytes, total);
            bar.set_message(doing);
        });
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.console.stderr.push(|screen| {
            if let Some(bar) = screen.bar.take() {
                bar.finish_and_clear();
            }
        });
    }
}
