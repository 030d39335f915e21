//! Turns the spellings that launchers allow into the one that clap reads.
//!
//! An option has one dash or two, any case, and `=` or a space before its value. Which options
//! exist, and which take a value, is asked of the clap command, so there is one table.

use anyhow::{Context, Result, anyhow, ensure};
use clap::{Arg, ArgAction, Command};
use std::{
    collections::VecDeque,
    ffi::{OsStr, OsString},
    os::unix::ffi::OsStrExt,
};

/// The options that take `NAME VALUE` as two words, or `NAME=VALUE` as one.
const NAME_VALUE_OPTIONS: &[&str] = &["env", "genv", "mca"];

/// Where an option was set.
#[derive(Clone, Debug, PartialEq)]
pub enum Origin {
    CommandLine,
    /// The text names the file and the line.
    ConfigFile(String),
    /// The text is the variable's name.
    Variable(String),
}

/// One use of an option.
#[derive(Clone, Debug, PartialEq)]
pub struct GivenOption {
    /// The option's main name, whichever alias was used.
    pub long: String,
    pub value: Option<OsString>,
    pub origin: Origin,
}

impl GivenOption {
    /// Spells the option as clap reads it: `--long` or `--long=value`.
    pub fn canonical(&self) -> OsString {
        let mut word = OsString::from(format!("--{}", self.long));
        if let Some(value) = &self.value {
            word.push("=");
            word.push(value);
        }
        word
    }
}

/// One part of a command line: some options, and the program that follows them, if any.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Section {
    pub options: Vec<GivenOption>,
    pub argv: Vec<OsString>,
}

/// Splits `words` into sections at each lone `:` that is not an option's value.
pub fn sections(command: &Command, mut words: VecDeque<OsString>, origin: &Origin) -> Result<Vec<Section>> {
    let mut sections = Vec::new();
    while !words.is_empty() {
        let options = take_options(command, &mut words, origin)?;
        let end = words.iter().position(|word| word == ":").unwrap_or(words.len());
        let argv: Vec<_> = words.drain(..end).collect();
        let has_colon = words.pop_front().is_some();
        let is_only_section = !has_colon && sections.is_empty();
        ensure!(
            is_only_section || !argv.is_empty(),
            "section {} names no program; a lone `:` joins two",
            sections.len() + 1
        );
        sections.push(Section { options, argv });
    }
    Ok(sections)
}

/// Takes options off the front of `words`, up to `--` or the first word with no dash.
pub fn take_options(command: &Command, words: &mut VecDeque<OsString>, origin: &Origin) -> Result<Vec<GivenOption>> {
    let mut options = Vec::new();
    while words.front().is_some_and(|word| word.as_bytes().starts_with(b"-")) {
        let word = words.pop_front().unwrap_or_default();
        if word == "--" {
            break;
        }
        let (spelling, attached) = split_at_equals(&word);
        let spelling = spelling.to_string_lossy();
        let mut name = spelling.trim_start_matches('-');
        let mut times = 1;
        // `-vv` means `-v -v`.
        if name.len() > 1 && name.bytes().all(|letter| letter == b'v') {
            times = name.len();
            name = "v";
        }
        let (arg, long) = find_option(command, name).ok_or_else(|| unknown_option_error(command, &spelling))?;
        let value = take_value(arg, attached, words).with_context(|| {
            let names = arg.get_value_names().unwrap_or_default();
            format!("{spelling} needs a value: {spelling} {}", names.join(" "))
        })?;
        options
            .extend(std::iter::repeat_n(GivenOption { long: long.to_owned(), value, origin: origin.clone() }, times));
    }
    Ok(options)
}

/// Takes an option's value, which is `Some(None)` if it has none. It returns `None` if the words run out.
fn take_value(arg: &Arg, attached: Option<&OsStr>, words: &mut VecDeque<OsString>) -> Option<Option<OsString>> {
    let mut value = match attached {
        Some(value) => value.to_owned(),
        None if arg.get_num_args().is_some_and(|count| count.min_values() > 0) => words.pop_front()?,
        None => return Some(None),
    };
    if arg.get_long().is_some_and(|long| NAME_VALUE_OPTIONS.contains(&long)) && split_at_equals(&value).1.is_none() {
        value.push("=");
        value.push(words.pop_front()?);
    }
    Some(Some(value))
}

/// Splits a word at its first `=`, if it has one.
pub fn split_at_equals(word: &OsStr) -> (&OsStr, Option<&OsStr>) {
    let mut parts = word.as_bytes().splitn(2, |&byte| byte == b'=').map(OsStr::from_bytes);
    (parts.next().unwrap_or_default(), parts.next())
}

fn names(arg: &Arg) -> impl Iterator<Item = String> {
    let longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    let shorts = arg.get_short().into_iter().chain(arg.get_all_short_aliases().unwrap_or_default());
    longs.map(str::to_owned).chain(shorts.map(String::from))
}

/// Finds an option by any of its names, and returns it with its main name.
///
/// The exact case is tried first, because Open MPI's `-N` and `-H` are not `-n` and `-h`.
fn find_option<'a>(command: &'a Command, name: &str) -> Option<(&'a Arg, &'a str)> {
    let exactly = |name: &str| command.get_arguments().find(|arg| names(arg).any(|known| known == name));
    let lower = name.to_ascii_lowercase();
    let arg =
        exactly(name).or_else(|| exactly(&lower)).or_else(|| exactly(&lower.replacen("checkpoint", "ckpoint", 1)))?;
    Some((arg, arg.get_long()?))
}

fn unknown_option_error(command: &Command, spelling: &str) -> anyhow::Error {
    let name: String = spelling.trim_start_matches('-').chars().take(64).collect::<String>().to_ascii_lowercase();
    if command.get_name() == "script" && ["n", "np", "ntasks"].contains(&name.as_str()) {
        return anyhow!("`ckpt script` runs its script once; give {spelling} to the launchers in it");
    }
    let likeness = |known: &String| {
        let whole = strsim::jaro_winkler(known, &name) + strsim::normalized_damerau_levenshtein(known, &name);
        // People leave out the first part of `--ckpoint-interval`.
        if known.strip_prefix("ckpoint-") == Some(&name) { f64::MAX } else { whole }
    };
    let nearest = command.get_arguments().flat_map(names).max_by(|a, b| likeness(a).total_cmp(&likeness(b)));
    let nearest = nearest.unwrap_or_default();
    let dashes = if nearest.len() > 1 && spelling.starts_with("--") { "--" } else { "-" };
    let command = command.get_bin_name().unwrap_or(command.get_name());
    anyhow!("`{command}` has no option {spelling}; the nearest is {dashes}{nearest}, and `{command} --help` lists all")
}

/// Joins two sources of options. Lists such as `-genv` add up, and otherwise `stronger` wins.
pub fn overlay(command: &Command, stronger: Vec<GivenOption>, mut weaker: Vec<GivenOption>) -> Vec<GivenOption> {
    // One way to name hosts overrides any other, and so it is with filtering the environment and with tagging lines.
    let subject = |given: &GivenOption| match given.long.as_str() {
        "hostfile" => "hosts".to_owned(),
        "genvlist" | "genvnone" => "genvall".to_owned(),
        "envlist" | "envnone" => "envall".to_owned(),
        "prepend-rank" | "tag-output" => "prepend-pattern".to_owned(),
        long => long.to_owned(),
    };
    let adds_up = |given: &GivenOption| NAME_VALUE_OPTIONS.contains(&given.long.as_str()) || given.long == "export";
    weaker.retain(|weak| adds_up(weak) || !stronger.iter().any(|strong| subject(strong) == subject(weak)));
    let mut options: Vec<GivenOption> = Vec::new();
    for given in weaker.into_iter().chain(stronger) {
        let action = find_option(command, &given.long).map(|(arg, _)| arg.get_action());
        // Each section may repeat a global option, so long as they agree.
        if matches!(action, Some(ArgAction::Append | ArgAction::Count))
            || !options.iter().any(|known| known.long == given.long && known.value == given.value)
        {
            options.push(given);
        }
    }
    options
}
