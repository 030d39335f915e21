//! Converts a job and its settings to and from their stored form.

use super::{
    Host, Job, OutputOptions,
    binding::{Binding, Group, Level, RankCores},
    settings::{Interval, Settings, Starter},
};
use ckpt_abi::message::{Mpi, NodeLayout, Program, World};
use ckpt_format::job as stored;

impl From<Job> for stored::Job {
    fn from(Job { world, binding, output, checkpoints, variables, reports_bindings: _ }: Job) -> Self {
        let to_record = |RankCores { within: (level, index), cores }: &RankCores| stored::RankCores {
            within: ((*level).into(), *index),
            cores: cores.clone(),
        };
        let rank_cores =
            if let Binding::ByRank(ranks) = &binding { ranks.iter().map(to_record).collect() } else { Vec::new() };
        Self {
            world: world_to_record(world),
            binding: binding.into(),
            rank_cores,
            output: output.into(),
            checkpoints,
            variables,
        }
    }
}

impl From<stored::Job> for Job {
    fn from(stored::Job { world, binding, rank_cores, output, checkpoints, variables }: stored::Job) -> Self {
        let from_record =
            |stored::RankCores { within: (level, index), cores }| RankCores { within: (level.into(), index), cores };
        let binding = if rank_cores.is_empty() {
            binding.into()
        } else {
            Binding::ByRank(rank_cores.into_iter().map(from_record).collect())
        };
        Self {
            world: world_from_record(world),
            binding,
            output: output.into(),
            checkpoints,
            variables,
            reports_bindings: false,
        }
    }
}

fn world_to_record(world: World) -> stored::World {
    let program = |Program { argv, env, wdir, ranks }| stored::Program { argv, env, wdir, ranks };
    let node = |NodeLayout { host, ranks }| stored::NodeLayout { host, ranks };
    stored::World {
        id: world.id,
        programs: world.programs.into_iter().map(program).collect(),
        nodes: world.nodes.into_iter().map(node).collect(),
        mpi: mpi_to_record(world.mpi),
        universe_size: world.universe_size,
        stdin_rank: world.stdin_rank,
        survive_deaths: world.survive_deaths,
        guard_sigterm: world.shield_sigterm,
    }
}

fn world_from_record(world: stored::World) -> World {
    let program = |stored::Program { argv, env, wdir, ranks }| Program { argv, env, wdir, ranks };
    let node = |stored::NodeLayout { host, ranks }| NodeLayout { host, ranks };
    World {
        id: world.id,
        programs: world.programs.into_iter().map(program).collect(),
        nodes: world.nodes.into_iter().map(node).collect(),
        mpi: mpi_from_record(world.mpi),
        universe_size: world.universe_size,
        stdin_rank: world.stdin_rank,
        survive_deaths: world.survive_deaths,
        shield_sigterm: world.guard_sigterm,
    }
}

pub fn mpi_to_record(mpi: Mpi) -> stored::Mpi {
    match mpi {
        Mpi::Unknown => stored::Mpi::Unknown,
        Mpi::Mpich => stored::Mpi::Mpich,
        Mpi::OpenMpi => stored::Mpi::OpenMpi,
    }
}

pub fn mpi_from_record(mpi: stored::Mpi) -> Mpi {
    match mpi {
        stored::Mpi::Unknown => Mpi::Unknown,
        stored::Mpi::Mpich => Mpi::Mpich,
        stored::Mpi::OpenMpi => Mpi::OpenMpi,
    }
}

impl From<Binding> for stored::Binding {
    fn from(binding: Binding) -> Self {
        match binding {
            Binding::None | Binding::ByRank(_) => Self::None,
            Binding::RoundRobin => Self::RoundRobin,
            Binding::User(cpus) => Self::User(cpus),
            Binding::Parts { to, across } => Self::Topology { to: to.into(), across: across.into() },
        }
    }
}

impl From<stored::Binding> for Binding {
    fn from(binding: stored::Binding) -> Self {
        match binding {
            stored::Binding::None => Self::None,
            stored::Binding::RoundRobin => Self::RoundRobin,
            stored::Binding::User(cpus) => Self::User(cpus),
            stored::Binding::Topology { to, across } => Self::Parts { to: to.into(), across: across.into() },
        }
    }
}

impl From<Group> for stored::CpuGroup {
    fn from(Group { level, count }: Group) -> Self {
        Self { level: level.into(), count }
    }
}

impl From<stored::CpuGroup> for Group {
    fn from(stored::CpuGroup { level, count }: stored::CpuGroup) -> Self {
        Self { level: level.into(), count }
    }
}

impl From<Level> for stored::TopologyLevel {
    fn from(level: Level) -> Self {
        match level {
            Level::Thread => Self::Thread,
            Level::Core => Self::Core,
            Level::Cache(number) => Self::Cache(number),
            Level::Numa => Self::Numa,
            Level::Socket => Self::Socket,
            Level::Machine => Self::Machine,
        }
    }
}

impl From<stored::TopologyLevel> for Level {
    fn from(level: stored::TopologyLevel) -> Self {
        match level {
            stored::TopologyLevel::Thread => Self::Thread,
            stored::TopologyLevel::Core => Self::Core,
            stored::TopologyLevel::Cache(number) => Self::Cache(number),
            stored::TopologyLevel::Numa => Self::Numa,
            stored::TopologyLevel::Socket => Self::Socket,
            stored::TopologyLevel::Machine => Self::Machine,
        }
    }
}

impl From<OutputOptions> for stored::OutputOptions {
    fn from(
        OutputOptions { prepend, stdout_file, stderr_file, merge_stderr, print_exit_codes }: OutputOptions,
    ) -> Self {
        Self { prepend, stdout_file, stderr_file, merge_stderr, print_exit_codes }
    }
}

impl From<stored::OutputOptions> for OutputOptions {
    fn from(
        stored::OutputOptions { prepend, stdout_file, stderr_file, merge_stderr, print_exit_codes }: stored::OutputOptions,
    ) -> Self {
        Self { prepend, stdout_file, stderr_file, merge_stderr, print_exit_codes }
    }
}

impl From<Host> for stored::Host {
    fn from(Host { name, slots, user }: Host) -> Self {
        Self { name, slots, user }
    }
}

impl From<stored::Host> for Host {
    fn from(stored::Host { name, slots, user }: stored::Host) -> Self {
        Self { name, slots, user }
    }
}

impl From<Settings> for stored::Settings {
    fn from(settings: Settings) -> Self {
        Self {
            interval: settings.interval.and_then(interval_to_record),
            keep: settings.keep,
            criu: settings.criu,
            buffer_bytes: settings.buffer_bytes,
            local: settings.local,
            save: settings.save,
            file_limit: settings.file_limit,
            track: settings.track,
            gpu: settings.gpu,
            network: settings.network,
            mtbf: settings.mtbf,
            on_term: settings.on_term,
            heartbeat: settings.heartbeat,
            stall_timeout: settings.stall_timeout,
            max_restarts: settings.max_restarts,
            requeue: settings.requeue,
            starter: settings.starter.map(Into::into),
            launcher_exec: settings.launcher_exec,
            launcher_args: settings.launcher_args,
            iface: settings.iface,
            port_range: settings.port_range,
        }
    }
}

impl From<stored::Settings> for Settings {
    fn from(settings: stored::Settings) -> Self {
        Self {
            interval: settings.interval.map(Into::into),
            keep: settings.keep,
            criu: settings.criu,
            buffer_bytes: settings.buffer_bytes,
            local: settings.local,
            save: settings.save,
            file_limit: settings.file_limit,
            track: settings.track,
            gpu: settings.gpu,
            network: settings.network,
            mtbf: settings.mtbf,
            on_term: settings.on_term,
            heartbeat: settings.heartbeat,
            stall_timeout: settings.stall_timeout,
            max_restarts: settings.max_restarts,
            requeue: settings.requeue,
            starter: settings.starter.map(Into::into),
            launcher_exec: settings.launcher_exec,
            launcher_args: settings.launcher_args,
            iface: settings.iface,
            port_range: settings.port_range,
        }
    }
}

fn interval_to_record(interval: Interval) -> Option<stored::Interval> {
    match interval {
        Interval::Every(time) => Some(stored::Interval::Every(time)),
        Interval::Auto => Some(stored::Interval::Auto),
        Interval::Off => None,
    }
}

impl From<stored::Interval> for Interval {
    fn from(interval: stored::Interval) -> Self {
        match interval {
            stored::Interval::Every(time) => Self::Every(time),
            stored::Interval::Auto => Self::Auto,
        }
    }
}

impl From<Starter> for stored::Starter {
    fn from(starter: Starter) -> Self {
        match starter {
            Starter::Fork => Self::Fork,
            Starter::Ssh => Self::Ssh,
            Starter::Slurm => Self::Slurm,
        }
    }
}

impl From<stored::Starter> for Starter {
    fn from(starter: stored::Starter) -> Self {
        match starter {
            stored::Starter::Fork => Self::Fork,
            stored::Starter::Ssh => Self::Ssh,
            stored::Starter::Slurm => Self::Slurm,
        }
    }
}
