//! Generates the man pages, the shell completions and the text of `-info`.

use super::grammar;
use anyhow::{Context, Result};
use clap::Command;
use clap_mangen::Man;
use std::{fs, io::Write, path::Path};

/// The text of `-info`. It has the layout of Hydra's, because configure scripts search it.
pub const INFO: &str = concat!(
    "ckpt build details:\n",
    "    Version:                                 ",
    env!("CARGO_PKG_VERSION"),
    "\n",
    "    Process Manager:                         pmi pmix\n",
    "    Launchers available:                     ssh fork slurm\n",
    "    Resource management kernels available:   user slurm pbs lsf sge\n",
    "    Checkpointing libraries available:       criu\n",
);

/// Returns the script that completes `ckpt`'s options in `shell`.
pub fn completions(shell: clap_complete::Shell) -> Vec<u8> {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut grammar::command(), "ckpt", &mut script);
    script
}

/// Writes `ckpt.1`, a page for each command, and `restart.1`.
pub fn write_pages(folder: &Path) -> Result<()> {
    let top = grammar::command();
    let mut pages = pages_from("ckpt".into(), &top);
    pages.extend(top.find_subcommand("restart").map(|command| ("restart".to_owned(), command)));
    for (name, command) in pages {
        let path = folder.join(format!("{name}.1"));
        let written = fs::create_dir_all(folder).and_then(|()| fs::write(&path, page(command)?));
        written.with_context(|| format!("cannot write {}", path.display()))?;
    }
    Ok(())
}

/// Lists `command` and all commands below it, each with the name of its page.
fn pages_from(name: String, command: &Command) -> Vec<(String, &Command)> {
    let below = command.get_subcommands().filter(|command| has_page(command));
    let mut pages: Vec<_> = below.flat_map(|below| pages_from(format!("{name}-{}", below.get_name()), below)).collect();
    pages.push((name, command));
    pages
}

fn page(command: &Command) -> std::io::Result<Vec<u8>> {
    let source = concat!("ckpt ", env!("CARGO_PKG_VERSION"));
    let with_pages = command.clone().mut_subcommands(|command| {
        let hidden = !has_page(&command);
        command.hide(hidden)
    });
    let man = Man::new(with_pages).source(source);
    let verbatim = |text: &str| format!(".nf\n{}\n.fi", text.replace('-', "\\-"));
    let mut page = Vec::new();
    man.render_title(&mut page)?;
    // This turns hyphenation off, so that the names of options can be searched for.
    writeln!(page, ".nh\n.ad l")?;
    man.render_name_section(&mut page)?;
    let usage = command.clone().render_usage().to_string();
    writeln!(page, ".SH SYNOPSIS\n{}", verbatim(usage.trim_start_matches("Usage: ")))?;
    man.render_options_section(&mut page)?;
    if command.has_subcommands() {
        man.render_subcommands_section(&mut page)?;
    }
    if let Some(notes) = command.get_after_help() {
        writeln!(page, ".SH NOTES\n{}", verbatim(&notes.to_string()))?;
    }
    Ok(page)
}

fn has_page(command: &Command) -> bool {
    !command.is_hide_set() && command.get_name() != "help"
}
