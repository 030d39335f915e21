//! Tests the job's sockets in any state, at any moment, and on any hosts.

mod hosts;
mod moments;
mod states;
mod torture;

use ckpt_tests::{Cluster, Launch, Mpi};

/// An MPI library with one of its TCP transports.
#[derive(Clone, Copy, Debug, PartialEq)]
enum Stack {
    MpichOfi,
    MpichUcx,
    OpenMpi4,
    OpenMpi5,
    /// The library over the stand-in libfabric.
    StandIn(Mpi),
}

impl Stack {
    fn mpi(self) -> Mpi {
        match self {
            Self::MpichOfi | Self::MpichUcx => Mpi::Mpich5,
            Self::OpenMpi4 => Mpi::OpenMpi4,
            Self::OpenMpi5 => Mpi::OpenMpi5,
            Self::StandIn(mpi) => mpi,
        }
    }

    /// Prepares `ckpt run` with these arguments.
    fn run(self, cluster: &Cluster, arguments: &str) -> Launch {
        let launch = cluster.command(&format!("ckpt run {arguments}"));
        match self {
            Self::MpichOfi => launch.env("MPIR_CVAR_CH4_NETMOD", "ofi"),
            Self::MpichUcx => launch.env("MPIR_CVAR_CH4_NETMOD", "ucx"),
            Self::OpenMpi4 | Self::OpenMpi5 => launch,
            Self::StandIn(_) => launch.env("HYDRA_CKPOINT_NETWORK", "rdma").env("FI_PROVIDER", "tcp"),
        }
    }
}

/// Makes a test of `$check(stack)` for each stack.
macro_rules! on_every_stack {
    ($check:ident) => {
        mod $check {
            $crate::on_every_stack!($check: mpich_ofi MpichOfi, mpich_ucx MpichUcx, open_mpi_4 OpenMpi4, open_mpi_5 OpenMpi5);
        }
    };
    ($check:ident: $($name:ident $stack:ident),+) => {
        $(#[test]
        fn $name() {
            ckpt_tests::require!($crate::Stack::$stack.mpi());
            super::$check($crate::Stack::$stack);
        })+
    };
}
use on_every_stack;

/// Lists the TCP ports that something listens on, on any address of `host`, apart from sshd's.
fn listening_ports(cluster: &Cluster, host: &str) -> Vec<u16> {
    let listing = cluster.host(host).root_shell("ss -Hltn");
    let port = |line: &str| line.split_whitespace().nth(3)?.rsplit(':').next()?.parse().ok();
    let ports: std::collections::BTreeSet<u16> = listing.lines().filter_map(port).collect();
    ports.into_iter().filter(|&port| port != 22).collect()
}

/// Has a process outside the job listen on these ports of `host`, for as long as the result lives.
fn occupy(cluster: &Cluster, host: &str, ports: &[u16]) -> ckpt_tests::Job {
    let script = "import signal, socket, sys
held = [socket.create_server(('', int(port)), family=socket.AF_INET6, dualstack_ipv6=True) for port in sys.argv[1:]]
print('listening', flush=True)
signal.pause()";
    let mut stranger =
        cluster.host(host).command("python3 -c").arg(script).args(ports.iter().map(u16::to_string)).start();
    stranger.wait_for_stdout("listening");
    stranger
}
