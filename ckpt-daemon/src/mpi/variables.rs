//! Reads, narrows and refuses the variables by which MPI libraries choose their transports.

use anyhow::{Result, bail};
use ckpt_abi::message::Program;
use std::ffi::OsStr;

/// A variable that lists what a library may use or, after a `^`, what it may not.
pub struct TransportList {
    pub name: &'static str,
    /// The transports that can be checkpointed, all of which are chosen if the user sets nothing.
    pub defaults: &'static [&'static str],
    /// The other words that the user may give, each with the word that it is narrowed to.
    pub synonyms: &'static [(&'static str, &'static str)],
}

impl TransportList {
    /// Returns the part of the user's setting that can be checkpointed, or refuses the setting.
    /// A default is chosen only if it `is_on_offer`.
    pub fn narrow(&self, program: &Program, is_on_offer: impl Fn(&str) -> bool) -> Result<Vec<&'static str>> {
        let usable: Vec<_> = self.defaults.iter().copied().filter(|word| is_on_offer(word)).collect();
        // With no setting, the user has excluded nothing.
        let given = setting(program, self.name).filter(|given| given != "all").unwrap_or_else(|| "^".into());
        let known = |word: &str| {
            usable.iter().chain(self.synonyms.iter().map(|(_, meant)| meant)).find(|known| **known == word).copied()
        };
        let chosen: Option<Vec<_>> = match given.strip_prefix('^') {
            Some(unwanted) => Some(
                usable
                    .iter()
                    .copied()
                    .filter(|&word| !words(unwanted).any(|other| self.meaning(other) == word))
                    .collect(),
            ),
            None => words(&given).map(|word| known(self.meaning(word))).collect(),
        };
        chosen.filter(|chosen| !chosen.is_empty()).map_or_else(|| refuse(self.name, &given, &usable.join(",")), Ok)
    }

    fn meaning<'a>(&self, word: &'a str) -> &'a str {
        self.synonyms.iter().find(|(synonym, _)| *synonym == word).map_or(word, |(_, meant)| meant)
    }
}

/// Sets a variable unless the user has set it.
pub fn set_default(program: &mut Program, name: &str, value: impl AsRef<OsStr>) {
    if program.variable(name).is_none() {
        program.env.push((name.into(), value.as_ref().into()));
    }
}

/// Sets a variable to the first of `values`, unless the user has given one of them. Any other value is refused.
pub fn require_one_of(program: &mut Program, name: &str, values: &[&str]) -> Result<()> {
    match setting(program, name) {
        None => program.env.push((name.into(), values[0].into())),
        Some(given) if values.contains(&given.to_lowercase().as_str()) => {}
        Some(given) => return refuse(name, &given, values[0]),
    }
    Ok(())
}

/// Keeps Open MPI from the `unusable` components of a framework, whose others are all fine.
pub fn exclude(program: &mut Program, name: &str, unusable: &[&str]) -> Result<()> {
    let given = setting(program, name).unwrap_or_else(|| "^".into());
    match given.strip_prefix('^') {
        Some(unwanted) => {
            let all: Vec<_> =
                words(unwanted).filter(|word| !unusable.contains(word)).chain(unusable.iter().copied()).collect();
            program.env.push((name.into(), format!("^{}", all.join(",")).into()));
        }
        None if words(&given).any(|word| unusable.contains(&word)) => {
            return refuse(name, &given, &format!("^{}", unusable.join(",")));
        }
        None => {}
    }
    Ok(())
}

/// Returns a variable's value without the space around it. An empty value counts as unset.
pub fn setting(program: &Program, name: &str) -> Option<String> {
    program.variable(name).map(|value| value.to_string_lossy().trim().to_owned()).filter(|value| !value.is_empty())
}

pub fn words(list: &str) -> impl Iterator<Item = &str> {
    list.split(',').map(str::trim).filter(|word| !word.is_empty())
}

pub fn refuse<T>(name: &str, given: &str, usable: &str) -> Result<T> {
    bail!(
        "with {name}={given} the job could not be checkpointed; no rank was started. \
         Unset it, set it to {usable}, or run without checkpoints (--no-ckpoint)"
    )
}
