//! Reads PMI-1's request to spawn. It has a part for each program, and each part has a line for each field.

use ckpt_abi::{
    message::Program,
    step::{PREPUT_VARIABLE, SpawnedProgram},
};
use std::{collections::BTreeMap, ffi::OsStr, os::unix::ffi::OsStrExt};

/// The most fields of a part, and the most parts.
const MAX_FIELDS: usize = 4096;

/// A request of which some lines have come.
#[derive(Default)]
pub struct PartialSpawn {
    programs: Vec<SpawnedProgram>,
    /// The fields of the part that is being read.
    fields: BTreeMap<Vec<u8>, Vec<u8>>,
}

impl PartialSpawn {
    /// Takes one line, and returns the programs after the last. An error says what is wrong with the request.
    pub fn add_line(&mut self, line: &[u8]) -> Result<Option<Vec<SpawnedProgram>>, String> {
        if self.fields.len().max(self.programs.len()) > MAX_FIELDS {
            return Err(format!("has more than {MAX_FIELDS} arguments or programs"));
        }
        if line != b"endcmd" {
            let equals = line.iter().position(|&byte| byte == b'=').ok_or("has a line with no value")?;
            self.fields.insert(line[..equals].into(), line[equals + 1..].into());
            return Ok(None);
        }
        self.programs.push(self.program()?);
        let is_last = self.field("spawnssofar") == self.field("totspawns");
        self.fields.clear();
        Ok(is_last.then(|| std::mem::take(&mut self.programs)))
    }

    fn program(&self) -> Result<SpawnedProgram, String> {
        let name = self.field("execname").ok_or("names no program")?;
        let ranks = self.field("nprocs").and_then(|count| count.to_str()?.parse().ok()).ok_or("has no nprocs")?;
        let arguments = (1..).map_while(|number| self.field(&format!("arg{number}")));
        let preput: Vec<_> = self.pairs("preput").map(|(key, value)| [key, value].join(OsStr::new("="))).collect();
        let info = |wanted: &str| self.pairs("info").find(|(key, _)| *key == wanted).map(|(_, value)| value);
        Ok(SpawnedProgram {
            program: Program {
                argv: [name].into_iter().chain(arguments).map(Into::into).collect(),
                env: vec![(PREPUT_VARIABLE.into(), preput.join(OsStr::new("\n")))],
                wdir: info("wdir").unwrap_or_default().into(),
                ranks,
            },
            hosts: info("host").or(info("hosts")).map(|hosts| hosts.to_string_lossy().into()),
        })
    }

    fn field(&self, name: &str) -> Option<&OsStr> {
        self.fields.get(name.as_bytes()).map(|value| OsStr::from_bytes(value))
    }

    fn pairs(&self, kind: &str) -> impl Iterator<Item = (&OsStr, &OsStr)> {
        (0..).map_while(move |index| {
            self.field(&format!("{kind}_key_{index}")).zip(self.field(&format!("{kind}_val_{index}")))
        })
    }
}
