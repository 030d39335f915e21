//! What the packets of a job with `--flow-tags` say.

use crate::{bytes_in_dscp, bytes_tagged};
use ckpt_abi::flow::{LIBRARY, Primitive, Primitive::*, Tag};
use ckpt_tests::{
    Cluster, ClusterOptions, HostOptions, Mpi, Outcome,
    flow::{FatTree, Sniffer, Stream, install_tagger},
    for_each_library, program, program_with, require,
};

/// Each of the programs' large calls sends at least this much from one host to the other.
const LEAST_BYTES: usize = 200 << 10;
const LARGE_CALLS: [Primitive; 11] =
    [Send, Bcast, Reduce, Allreduce, Gather, Allgather, Scatter, Alltoall, ReduceScatter, Scan, Neighbor];

for_each_library! {
    each_call_has_its_tag: mpich3 = Mpich3, mpich4 = Mpich4, mpich5 = Mpich5, open_mpi4 = OpenMpi4, open_mpi5 = OpenMpi5;
    each_fortran_binding_is_tagged: mpich4 = Mpich4, open_mpi4 = OpenMpi4;
}

/// Runs a command that must succeed. Returns what each of the first two nodes has sent.
fn sniff(cluster: &Cluster, line: &str) -> (Outcome, [Vec<Stream>; 2]) {
    let sniffers = ["node1", "node2"].map(|node| Sniffer::on(&cluster.host(node)));
    let outcome = cluster.run(line);
    outcome.assert_success();
    (outcome, sniffers.map(|mut sniffer| sniffer.take()))
}

fn each_call_has_its_tag(mpi: Mpi) {
    let cluster = Cluster::new(2);
    let _network = FatTree::with_taggers(&cluster, 2, "");
    let app = program("calls", mpi);
    let (outcome, by_host) =
        sniff(&cluster, &format!("ckpt run --flow-tags -hosts node1:2,node2:2 {app} connect node2"));
    assert!(!outcome.stderr.contains("tagger"));
    let streams = by_host.concat();
    for primitive in LARGE_CALLS.into_iter().chain(outcome.stdout.contains("has windows").then_some(Rma)) {
        assert!(bytes_tagged(&streams, primitive) >= LEAST_BYTES, "{primitive}: {streams:#?}");
    }
    assert!(bytes_tagged(&streams, Barrier) > 0);

    for (host, streams) in (0..).zip(&by_host) {
        for (stream, tag) in streams.iter().filter_map(|stream| Some((stream, stream.tag?))) {
            assert_eq!(tag.source / 2, host, "{stream:?}");
            assert!(tag.destination / 2 == 1 - host || tag.destination == Tag::UNKNOWN_RANK, "{stream:?}");
            if stream.payload_bytes >= LEAST_BYTES && LARGE_CALLS.contains(&tag.primitive) {
                assert_eq!(tag.communicator == 0, ![Scan, Neighbor].contains(&tag.primitive), "{stream:?}");
            }
        }
    }
    // The ranks have long been introduced when this call comes.
    let all_to_all = streams.iter().filter_map(|stream| stream.tag.filter(|tag| tag.primitive == Alltoall));
    let pairs: Vec<_> = all_to_all.map(|tag| (tag.source, tag.destination)).collect();
    for pair in [(0, 2), (0, 3), (1, 2), (1, 3), (2, 0), (2, 1), (3, 0), (3, 1)] {
        assert!(pairs.contains(&pair), "{pair:?} is not among {pairs:?}");
    }

    let to_ssh: Vec<_> = streams.iter().filter(|stream| stream.destination.port() == 22).collect();
    assert!(matches!(to_ssh[..], [Stream { tag: None, dscp: 0, payload_bytes: 8, .. }]), "{to_ssh:?}");

    let (_, [from_rank_0, _]) = sniff(&cluster, &format!("ckpt run --flow-tags -hosts node1,node2 {app} threads"));
    let [broadcast, reduced] = [Bcast, Reduce].map(|primitive| bytes_tagged(&from_rank_0, primitive));
    assert!(broadcast > 0 && reduced > 0 && broadcast + reduced >= 16 * LEAST_BYTES, "{from_rank_0:#?}");
}

fn each_fortran_binding_is_tagged(mpi: Mpi) {
    let cluster = Cluster::new(2);
    let _network = FatTree::with_taggers(&cluster, 2, "");
    let line = format!("ckpt run --flow-tags -hosts node1,node2 {}", program("calls_fortran", mpi));
    let streams = sniff(&cluster, &line).1.concat();
    for primitive in [Bcast, Reduce, Scan] {
        assert!(bytes_tagged(&streams, primitive) >= LEAST_BYTES, "{primitive}: {streams:#?}");
    }
}

#[test]
fn a_scripts_steps_an_interpreter_and_a_job_without_checkpoints_are_tagged() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let _network = FatTree::with_taggers(&cluster, 2, "");
    let app = program("calls", Mpi::Mpich5);
    cluster.script("job.sh", &format!("#!/bin/sh\nmpiexec -n 2 {app}\n"));
    cluster.write("job.py", "from mpi4py import MPI\nMPI.COMM_WORLD.Bcast(bytearray(1 << 18))\n");
    for line in [
        "ckpt script --flow-tags -hosts node1,node2 job.sh".into(),
        format!("env HYDRA_CKPOINT_FLOW_TAGS=1 mpiexec --no-ckpoint -hosts node1,node2 {app}"),
        format!("ckpt run --flow-tags -hosts node1,node2 {} job.py", Mpi::Mpich5.tool("python")),
        "ckpt run --flow-tags --mpi openmpi -hosts node1,node2 /usr/bin/python3 job.py".into(),
    ] {
        assert!(bytes_tagged(&sniff(&cluster, &line).1.concat(), Bcast) >= LEAST_BYTES, "{line}");
    }
}

#[test]
fn without_a_tagger_the_primitive_is_in_dscp_and_a_notice_says_so() {
    let cluster = Cluster::new(2);
    let line = format!("ckpt run --flow-tags -hosts node1,node2 {}", program("calls", Mpi::OpenMpi4));
    let (outcome, by_host) = sniff(&cluster, &line);
    assert_eq!(outcome.stderr.matches("only the MPI primitive, in their DSCP bits").count(), 1);
    // Bytes that still wait in the socket get the next call's bits.
    let bytes = LARGE_CALLS.map(|primitive| bytes_in_dscp(&by_host.concat(), primitive));
    assert!(!bytes.contains(&0) && bytes.iter().sum::<usize>() >= bytes.len() * LEAST_BYTES, "{bytes:?}");
}

#[test]
fn a_job_that_does_not_ask_has_neither_the_library_nor_marks() {
    let cluster = Cluster::new(2);
    let _network = FatTree::with_taggers(&cluster, 2, "");
    let line = format!("sh -c 'cat /proc/$$/maps; ls $CKPT_JOB; exec {}'", program("calls", Mpi::OpenMpi4));
    let (outcome, by_host) = sniff(&cluster, &format!("ckpt run -hosts node1,node2 {line}"));
    assert!(outcome.stdout.contains("libckpt_preload.so") && !outcome.stdout.contains(LIBRARY));
    let streams = by_host.concat();
    assert!(streams.iter().any(|stream| stream.payload_bytes >= LEAST_BYTES));
    let is_marked = |stream: &&Stream| stream.tag.is_some() || Primitive::from_dscp(stream.dscp).is_some();
    assert_eq!(streams.iter().filter(is_marked).count(), 0, "{streams:#?}");
}

#[test]
fn an_interpreters_modules_each_reach_their_own_mpi_even_by_a_form_that_it_lacks() {
    require!(Mpi::Mpich3);
    let cluster = Cluster::new(2);
    let stubs = program_with("stubs", Mpi::None, &["-shared", "-fPIC", "-DSTUBS"]);
    let real = program_with("stubs", Mpi::Mpich3, &["-shared", "-fPIC"]);
    let script = format!(
        "from ctypes import CDLL\nstubs = CDLL({stubs:?})\nfirst = stubs.broadcast_by_tail_call()\n\
         real = CDLL({real:?})\nprint([first, stubs.broadcast(), real.broadcast()])"
    );
    cluster.write("job.py", script);
    let (outcome, by_host) = sniff(&cluster, "ckpt run --flow-tags -hosts node1,node2 /usr/bin/python3 job.py");
    assert_eq!(outcome.stdout, "[42, 43, 44]\n[42, 43, 44]\n");
    assert!(bytes_in_dscp(&by_host.concat(), Bcast) > 0);
}

#[test]
fn connections_through_a_router_get_dscp_and_no_tag() {
    require!(Mpi::OpenMpi5);
    for ipv6_only in [false, true] {
        let mpi = if ipv6_only { Mpi::OpenMpi5 } else { Mpi::OpenMpi4 };
        let cluster = Cluster::with(1, ClusterOptions { ipv6_only, ..Default::default() });
        cluster.add_host("node2", HostOptions { subnet: 1, ..Default::default() });
        for node in ["node1", "node2"] {
            install_tagger(&cluster.host(node));
        }
        let line = format!("ckpt run --flow-tags -hosts node1,node2 {}", program("calls", mpi));
        let streams = sniff(&cluster, &line).1.concat();
        assert!(bytes_in_dscp(&streams, Bcast) > 0 && streams.iter().all(|stream| stream.tag.is_none()));
    }
}
