//! `ckpt list`: shows a prefix's checkpoints, from their manifests alone.

use super::Common;
use crate::report::{
    stdout::{print, print_json},
    wording,
};
use bytesize::ByteSize;
use ckpt_format::{Record, job::JobRecord};
use ckpt_storage::{Error, Level, Manifest, Store};
use serde::Serialize;

#[derive(Clone, Debug, clap::Args)]
pub struct Args {}

/// One checkpoint. `--json` prints a list of these.
#[derive(Serialize)]
struct Row {
    num: u64,
    parent: Option<u64>,
    time: String,
    ranks: u32,
    nodes: usize,
    memory_bytes: u64,
    stored_bytes: u64,
    pause_seconds: f64,
    level: Level,
    nodes_in_prefix: usize,
    /// This is `None` if the job record cannot be read.
    command: Option<String>,
}

/// Returns the exit status.
pub fn run(common: &Common, _: &Args) -> anyhow::Result<u8> {
    let store = Store::open(&common.prefix, common.trust_owner)?;
    let mut rows = Vec::new();
    for num in store.numbers()? {
        match store.manifest(num) {
            Ok(manifest) => {
                if let Err(newer @ ckpt_format::Error::Newer { .. }) = JobRecord::decode(&manifest.job) {
                    tracing::warn!("checkpoint {num} is from a later release: {newer}");
                }
                rows.push(Row::new(&store, &manifest)?);
            }
            // It has been pruned since the listing.
            Err(Error::NoCheckpoint { .. }) => {}
            Err(error @ (Error::Damaged { .. } | Error::Version { .. })) => {
                tracing::warn!("checkpoint {num} is left out: {error}");
            }
            Err(error) => return Err(error.into()),
        }
    }
    if common.json {
        print_json(&rows)?;
    } else if rows.is_empty() {
        tracing::info!("{} holds no checkpoints", common.prefix);
    } else {
        let command = rows.last().and_then(|row| row.command.as_deref()).unwrap_or("unknown");
        print(&format!("{}\n\nCommand: {command}\nTotal size: {}", table(&rows), ByteSize(store.data_bytes()?)))?;
    }
    Ok(0)
}

impl Row {
    fn new(store: &Store, manifest: &Manifest) -> ckpt_storage::Result<Self> {
        let (level, nodes_in_prefix) = store.level(manifest)?;
        let programs = JobRecord::decode(&manifest.job).ok().map(|record| record.job.world.programs);
        let sections = programs.map(|programs| Vec::from_iter(programs.into_iter().map(|program| program.argv)));
        Ok(Self {
            command: sections.map(|sections| wording::command_line(&sections)),
            num: manifest.num,
            parent: manifest.parent,
            time: humantime::format_rfc3339_seconds(manifest.time).to_string(),
            ranks: manifest.ranks,
            nodes: manifest.nodes.len(),
            memory_bytes: manifest.memory_bytes,
            stored_bytes: manifest.stored_bytes(),
            pause_seconds: manifest.pause_seconds,
            level,
            nodes_in_prefix,
        })
    }

    fn cells(&self) -> [String; 9] {
        let draining = |place| format!("{place} ({} of {} nodes drained)", self.nodes_in_prefix, self.nodes);
        [
            self.num.to_string(),
            self.parent.map_or("-".into(), |parent| parent.to_string()),
            self.time.replace('T', " ").replace('Z', ""),
            self.ranks.to_string(),
            self.nodes.to_string(),
            ByteSize(self.memory_bytes).to_string(),
            ByteSize(self.stored_bytes).to_string(),
            format!("{:.3} s", self.pause_seconds),
            match self.level {
                Level::Local => draining("local"),
                Level::Partner => draining("partner"),
                Level::Prefix => "prefix".into(),
            },
        ]
    }
}

/// Lays the rows out under a heading. Every column but the last is aligned to the right.
fn table(rows: &[Row]) -> String {
    let head = ["NUM", "PARENT", "TIME (UTC)", "RANKS", "NODES", "MEMORY", "STORED", "PAUSE", "LEVEL"];
    let lines: Vec<_> = std::iter::once(head.map(String::from)).chain(rows.iter().map(Row::cells)).collect();
    let widths: Vec<_> =
        (0..head.len()).map(|column| lines.iter().map(|line| line[column].len()).max().unwrap_or(0)).collect();
    let lay_out = |[figures @ .., level]: &[String; 9]| {
        let figures: String = figures.iter().zip(&widths).map(|(cell, width)| format!("{cell:>width$}  ")).collect();
        figures + level
    };
    lines.iter().map(lay_out).collect::<Vec<_>>().join("\n")
}
