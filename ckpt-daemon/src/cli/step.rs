//! Turns the command line of a launcher that is called inside a job into a step of that job.

use super::{
    grammar::Global,
    option_variables,
    options::RunOptions,
    parse::ProgramOptions,
    request,
    srun::Allocation,
    words::{GivenOption, Origin},
};
use crate::{
    hosts,
    job::{Host, Start, variables::Variables},
    step::{
        client::{self, Step},
        site::Site,
        slots::{Reservation, Shape},
    },
};
use anyhow::{Result, bail, ensure};

/// A launcher's command line.
pub struct Launch<'a> {
    pub global: &'a Global,
    pub options: RunOptions,
    pub programs: Vec<ProgramOptions>,
    pub given: &'a [GivenOption],
    pub srun: Option<Allocation>,
}

/// Runs the step, and returns its exit status.
pub fn run(
    Launch { global, mut options, mut programs, given, srun }: Launch,
    site: &Site,
    variables: &Variables,
) -> Result<u8> {
    let is_for_the_job = |given: &&GivenOption| {
        let has_variable =
            option_variables::names_for(&given.long).iter().any(|name| name.starts_with("HYDRA_CKPOINT"));
        given.origin == Origin::CommandLine && has_variable && !["mpi", "ckpoint-cpu"].contains(&given.long.as_str())
    };
    for given in given.iter().filter(is_for_the_job) {
        tracing::warn!("--{} is ignored in a step, which is saved with its job; give it to `ckpt script`", given.long);
    }
    options.resume = None;
    options.launch.checkpoints.ckpoint_gpu = Some(site.saves_gpus);
    options.launch.checkpoints.ckpoint_num = None;

    let named = &mut options.launch.hosts;
    // After a restart in another allocation, the first one's file is gone.
    named.hostfile.take_if(|path| variables.get("PBS_NODEFILE") == Some(path.as_os_str()));
    let mut reservation = None;
    if let Some(allocation) = srun {
        let reserved = reserve(&mut options, &mut programs, &allocation, site, variables)?;
        options.launch.hosts.hosts = as_list(&reservation.insert(reserved).hosts);
    } else if named.hosts.is_empty() && named.hostfile.is_none() {
        named.hosts = as_list(&site.hosts());
    }
    let request = request::run(global, &options, &programs, false, variables)?;
    let Start::Run { job, .. } = request.start else { bail!("a step cannot restart a job") };
    if reservation.is_some() {
        crate::step::output::empty_files(&job)?;
    }
    client::run(Step { job: *job, timeout: request.timeout, parent: None }, site)
}

fn as_list(hosts: &[Host]) -> Vec<String> {
    let bracketed = |name: &str| if name.contains(':') { format!("[{name}]") } else { name.into() };
    hosts.iter().map(|host| format!("{}:{}", bracketed(&host.name), host.slots)).collect()
}

/// Finds the slots for a step of srun's, and takes the options out that this has settled.
fn reserve(
    options: &mut RunOptions,
    programs: &mut [ProgramOptions],
    allocation: &Allocation,
    site: &Site,
    variables: &Variables,
) -> Result<Reservation> {
    let [program] = programs else { bail!("srun's `:` is not served inside a job of ckpt's; use mpiexec's") };
    let named = std::mem::take(&mut options.launch.hosts.hosts).join(",");
    let named = if named.is_empty() { Vec::new() } else { hosts::normalize(hosts::parse_list(&named)?)? };
    let named = named.iter().map(|host| site.node_named(&host.name)).collect::<Result<Vec<_>>>()?;
    let mut hosts: Vec<_> = site.hosts().into_iter().skip(allocation.skipped).collect();
    hosts.retain(|host| !allocation.excluded.contains(&host.name));
    hosts.retain(|host| named.is_empty() || site.node_named(&host.name).is_ok_and(|node| named.contains(&node)));

    let number =
        |name| variables.get(name).and_then(|text| text.to_str()?.parse::<u32>().ok()).filter(|&number| number > 0);
    let slots_per_rank =
        options.job.cpus_per_task.map_or(1, |cpus| cpus.div_ceil(number("SLURM_CPUS_PER_TASK").unwrap_or(1)));
    let per_host = options.launch.hosts.ppn.take();
    let host_count = options.job.nodes.take().or((!named.is_empty()).then_some(hosts.len() as u32));
    ensure!(
        host_count.unwrap_or(1) as usize <= hosts.len(),
        "the step needs {} hosts, and may use {}; no rank was started",
        host_count.unwrap_or(1),
        hosts.len()
    );
    let room = hosts.iter().map(|host| (host.slots / slots_per_rank).max(1)).sum();
    let from_per_host = per_host.map(|count| count.saturating_mul(host_count.unwrap_or(hosts.len() as u32)));
    let asked = program.options.np.filter(|&ranks| ranks > 0).or(from_per_host);
    let ranks = asked.or(number("SLURM_NTASKS")).or(host_count).unwrap_or(room);
    program.options.np = Some(ranks);
    options.launch.hosts.hostfile = None;

    let is_cyclic = options.job.map_by.is_some();
    // Slurm spreads a step over all the nodes of its job.
    let spread =
        per_host.map(|count| ranks.div_ceil(count)).or(is_cyclic.then_some(ranks)).or(number("SLURM_JOB_NUM_NODES"));
    let shape =
        Shape { ranks, hosts: host_count.or(spread.map(|count| count.min(hosts.len() as u32))), slots_per_rank };
    // A step inside a step would wait for its own slots.
    if allocation.overlaps || variables.get(ckpt_abi::call::RANK_VARIABLE).is_some() {
        return Ok(Reservation::overlapping(&hosts, shape));
    }
    Reservation::wait_for(site, &hosts, shape)
}
