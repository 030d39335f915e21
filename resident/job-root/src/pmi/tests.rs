use super::{wire::*, *};
use ckpt_abi::message::{NodeLayout, Program};
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

fn server() -> Server {
    let programs = [1, 2].map(|ranks| Program { ranks, ..Program::default() }).to_vec();
    let nodes = [vec![0, 1], vec![2]].map(|ranks| NodeLayout { host: String::new(), ranks }).to_vec();
    Server::new(&World { id: "j".into(), programs, nodes, ..World::default() })
}

fn reply(rank: Rank, line: &str) -> Action {
    Action::Reply(rank, line.into())
}

/// Has rank 1 send each request, and checks that it gets the reply beside it.
#[track_caller]
fn check(server: &mut Server, dialogue: &[(&str, &str)]) {
    for (request, expected) in dialogue {
        assert_eq!(server.handle_line(1, request.as_bytes()).last(), Some(&reply(1, expected)), "{request}");
    }
}

#[test]
fn a_rank_learns_its_job() {
    check(
        &mut server(),
        &[
            ("cmd=init pmi_version=1 pmi_subversion=1", "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0"),
            ("cmd=get_appnum", "cmd=appnum appnum=1 rc=0"),
            ("cmd=get_universe_size", "cmd=universe_size size=-1 rc=0"),
            ("cmd=get_my_kvsname", "cmd=my_kvsname kvsname=kvs_j rc=0"),
            ("cmd=get key=PMI_process_mapping", "cmd=get_result rc=0 msg=success value=(vector,(0,1,2),(1,1,1))"),
            ("cmd=get kvsname=kvs_j key=absent", "cmd=get_result rc=-1 msg=key_not_found value=unknown"),
            ("cmd=put key=PMI_dead_processes value=1", "cmd=put_result rc=-1 msg=key_is_reserved"),
            (&format!("cmd=put key=k value={:01025}", 0), "cmd=put_result rc=-1 msg=key_or_value_too_long"),
            ("cmd=finalize", "cmd=finalize_ack rc=0"),
        ],
    );
}

#[test]
fn a_barrier_carries_puts_both_ways() {
    let mut server = server();
    let pair = |key: &str, value: &str| (ByteBuf::from(key), ByteBuf::from(value));
    check(&mut server, &[("cmd=put kvsname=kvs_j key=-a/1 value=x=y", "cmd=put_result rc=0 msg=success")]);
    let entered = HubRequest::Barrier { rank: 1, puts: vec![pair("-a/1", "x=y")] };
    assert_eq!(server.handle_line(1, b"cmd=barrier_in"), [Action::Hub(entered)]);
    assert_eq!(server.barrier_over(vec![pair("far", "away")]), [reply(1, "cmd=barrier_out rc=0")]);
    check(&mut server, &[("cmd=get key=far", "cmd=get_result rc=0 msg=success value=away")]);
}

#[test]
fn the_dead_are_listed_in_order_of_death() {
    let mut server = server();
    server.note_death(2);
    server.note_death(0);
    check(&mut server, &[("cmd=get key=PMI_dead_processes", "cmd=get_result rc=0 msg=success value=2,0")]);
}

#[test]
fn a_spawn_of_two_programs_is_one_request() {
    let mut server = server();
    let request = "mcmd=spawn\nnprocs=2\nexecname=a\ntotspawns=2\nspawnssofar=1\narg1=x = y\nargcnt=1\nendcmd\n\
                   mcmd=spawn\nnprocs=1\nexecname=b\ntotspawns=2\nspawnssofar=2\ninfo_key_0=host\ninfo_val_0=far\nendcmd";
    let actions: Vec<_> = request.lines().flat_map(|line| server.handle_line(1, line.as_bytes())).collect();
    let [Action::Spawn(SpawnRequest { rank: 1, ticket, programs })] = &actions[..] else { panic!("{actions:?}") };
    assert_eq!((&programs[0].program.argv, programs[0].program.ranks), (&vec!["a".into(), "x = y".into()], 2));
    assert_eq!((&programs[1].program.argv, programs[1].hosts.as_deref()), (&vec!["b".into()], Some("far")));
    assert_eq!(server.answer_spawn(*ticket, true), Some(reply(1, "cmd=spawn_result rc=0")));
}

#[test]
fn what_cannot_be_served_ends_the_job_by_name() {
    let mut endless = vec![b'x'; LONGEST_LINE + 1];
    for (line, fault) in [
        (&b"cmd=init pmi_version=2 pmi_subversion=0"[..], "is not of version 1"),
        (b"cmd=dance", "is not part of PMI-1.1"),
        (b"cmd=put key=k", "has no value"),
        (&take_line(&mut endless).unwrap(), "is over the limit of 4096 bytes"),
    ] {
        let actions = server().handle_line(2, line);
        assert!(
            matches!(&actions[..], [Action::Fatal(text)] if text.contains("rank 2") && text.contains(fault)),
            "{actions:?}"
        );
    }
}

#[test]
fn a_repeating_layout_has_a_short_mapping() {
    let dealt: Vec<_> = (0..10_000).map(|rank| rank % 100).collect();
    assert_eq!(process_mapping(&dealt).unwrap(), "(vector,(0,100,1))");
}

/// Reads a mapping as MPICH does.
fn expand(mapping: &str, ranks: usize) -> Vec<u32> {
    let numbers: Vec<u32> = mapping.split(|letter: char| !letter.is_ascii_digit()).flat_map(str::parse).collect();
    let once = numbers
        .chunks(3)
        .flat_map(|block| (block[0]..block[0] + block[1]).flat_map(|node| vec![node; block[2] as usize]));
    once.cycle().take(ranks).collect()
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..ProptestConfig::default() })]

    #[test]
    fn a_mapping_gives_back_its_layout(nodes in vec(0..4u32, 1..40)) {
        prop_assert_eq!(expand(&process_mapping(&nodes).unwrap(), nodes.len()), nodes);
    }

    #[test]
    fn lines_come_out_whole_however_they_arrive(lines in vec("[^\n]{0,40}", 0..8), piece in 1..50usize) {
let mut received = Vec::new();
let mut taken = Vec::new();
        for bytes in lines.iter().map(|line| format!("{line}\n")).collect::<String>().as_bytes().chunks(piece) {
            received.extend(bytes);
            taken.extend(std::iter::from_fn(|| take_line(&mut received)));
        }
        prop_assert_eq!(taken, lines.into_iter().map(String::into_bytes).collect::<Vec<_>>());
    }

    #[test]
    fn any_value_comes_back_unchanged(value in vec(any::<u8>().prop_filter("a word", |byte| !b" \n".contains(byte)), 0..200)) {
        let mut server = server();
        server.handle_line(0, &[b"cmd=put key=k value=", &value[..]].concat());
        let expected = Action::Reply(1, [b"cmd=get_result rc=0 msg=success value=", &value[..]].concat());
        prop_assert_eq!(server.handle_line(1, b"cmd=get key=k"), [expected]);
    }

    #[test]
    fn no_request_is_left_without_an_outcome(
        lines in vec("(cmd=(init|get|put|barrier_in|abort|lookup_name|publish_name|[a-z]{0,3}))?( (key|value|service|port|exitcode|pmi_version|)=?[^\n]{0,3}){0,4}", 1..12)
    ) {
        let mut server = server();
        for line in lines {
            prop_assert!(!server.handle_line(0, line.as_bytes()).is_empty());
        }
    }
}
