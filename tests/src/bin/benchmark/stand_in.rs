//! Compares an MPI library over the stand-in libfabric with the same library straight on the same provider.

use crate::table::Table;
use ckpt_tests::{Cluster, Mpi, Outcome, program, program_with};

/// The stand-in comes first.
const WAYS: [&str; 2] = ["ckpt run --ckpoint-network rdma", "ckpt run --no-ckpoint"];
const MPICH: &str = "-genv MPIR_CVAR_CH4_NETMOD ofi";
/// With these options even a rank's messages to itself go through libfabric. The provider's name follows.
const OPEN_MPI: &str = "--mca pml cm --mca mtl ofi --mca opal_common_ofi_provider_include";
const MELT: &str = "units lj\nlattice fcc 0.8442\nregion box block 0 16 0 16 0 16\ncreate_box 1 box\ncreate_atoms 1 box\n\
    mass 1 1.0\nvelocity all create 3.0 87287\npair_style lj/cut 2.5\npair_coeff 1 1 1.0 1.0 2.5\nfix 1 all nve\n\
    run 20\nrun 300\n";

pub fn compare(pairs: usize) -> Table {
    let cluster = Cluster::new(2);
    let echo = program("echo", Mpi::OpenMpi5);
    let pingpong = program("pingpong", Mpi::Mpich5);
    let local_only = program_with("local_only", Mpi::None, &["-shared", "-fPIC"]);
    let alone = format!("{OPEN_MPI} shm -genv FI_PROVIDER shm -genv LD_PRELOAD {local_only} -hosts node1 -n 1");
    cluster.write("melt", MELT);
    let mut table = Table::default();

    let [ours, plain] = WAYS.map(|way| {
        let [few, many] = [20_000, 120_000]
            .map(|count| instructions(&cluster, &format!("{way} {alone}"), &format!("{echo} {count}")));
        (many - few) / 100_000.0
    });
    table.add("an 8-byte message over shm (instructions)", ours, plain);

    for _ in 0..pairs {
        let mut add = |measure: &str, arguments: &str, read: fn(&Outcome) -> f64| {
            let [ours, plain] = WAYS.map(|way| read(cluster.run(&format!("{way} {arguments}")).assert_success()));
            table.add(measure, ours, plain);
        };
        add("an 8-byte message over shm (ns)", &format!("{alone} {echo} 4000000"), |outcome| {
            first_number(&outcome.stdout) * 1e9
        });
        let over_tcp = format!("{MPICH} -genv FI_PROVIDER tcp -hosts node1,node2 -n 2 {pingpong} large-only");
        add("4 MiB messages over tcp (GB/s)", &over_tcp, |outcome| {
            f64::from(8 << 20) / first_number(&outcome.stdout) / 1e9
        });
        let lammps =
            format!("{OPEN_MPI} 'tcp;ofi_rxm' -genv FI_PROVIDER tcp -hosts node1,node2 -n 2 lmp -in melt -log none");
        add("LAMMPS over tcp (s)", &lammps, |outcome| {
            first_number(outcome.stdout.rsplit("Loop time of").next().expect("a time"))
        });
    }
    table
}

/// Counts the instructions of rank 0.
fn instructions(cluster: &Cluster, launch: &str, app: &str) -> f64 {
    cluster
        .run(&format!("{launch} valgrind --tool=callgrind --callgrind-out-file=counts.%q{{PMI_RANK}} {app}"))
        .assert_success();
    first_number(cluster.read("counts.0").split_once("\nsummary:").expect("a total").1)
}

fn first_number(text: &str) -> f64 {
    text.split_whitespace().next().and_then(|word| word.parse().ok()).expect("a number")
}
