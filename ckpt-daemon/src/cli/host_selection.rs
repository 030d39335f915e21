//! Chooses a job's hosts from the options, a host file or the allocation.

use super::{options::HostOptions, parse::ProgramOptions};
use crate::{
    hosts,
    job::{Host, variables::Variables},
};
use anyhow::{Context, Result, ensure};

/// Returns the hosts that the options name, or else those of the allocation. If neither names any, there are none.
pub fn named_hosts(options: &HostOptions, variables: &Variables) -> Result<Vec<Host>> {
    let from_file = options.hostfile.as_deref().map(hosts::file::read).transpose()?;
    let from_list = (!options.hosts.is_empty()).then(|| hosts::parse_list(&options.hosts.join(",")));
    let from_list = from_list.transpose().context("-hosts")?;
    let mut hosts = match (from_list, from_file) {
        (Some(chosen), Some(listed)) => hosts::choose(chosen, &listed)?,
        (Some(chosen), None) => hosts::normalize(chosen).context("-hosts")?,
        (None, Some(listed)) => listed,
        (None, None) => hosts::allocation::hosts(variables, options.ppn)?,
    };
    for host in &mut hosts {
        host.slots = options.ppn.unwrap_or(host.slots);
    }
    Ok(hosts)
}

/// Returns `named`, or if that is empty this machine, with `slots` or else one slot.
pub fn or_this_host(named: Vec<Host>, slots: Option<u32>) -> Result<Vec<Host>> {
    if !named.is_empty() {
        return Ok(named);
    }
    Ok(vec![Host { slots: slots.unwrap_or(1), ..hosts::this_host()? }])
}

/// Returns each section's hosts, or an empty list if the sections do not name their own.
pub fn hosts_by_section(
    job: &HostOptions,
    programs: &[ProgramOptions],
    variables: &Variables,
) -> Result<Vec<Vec<Host>>> {
    if programs.iter().all(|program| program.hosts.is_empty()) {
        return Ok(Vec::new());
    }
    let of_section = |program: &ProgramOptions| {
        let name = program.argv[0].display();
        ensure!(!program.hosts.is_empty(), "{name} has no -host, though other programs have; give one to each");
        named_hosts(&HostOptions { hosts: program.hosts.clone(), ..job.clone() }, variables)
    };
    programs.iter().map(of_section).collect()
}
