use super::*;
use crate::{
    hosts::{describe, tests::seeded},
    job::{
        Job, Request, Start, Starter,
        binding::Binding,
        settings::{Interval, Settings},
    },
};
use ckpt_abi::message::Mpi;
use proptest::prelude::*;
use std::{ffi::OsString, fs, os::unix::ffi::OsStringExt, path::Path, time::Duration};
use tempfile::NamedTempFile;

fn request_of(words: Vec<OsString>, variables: &Variables) -> Result<Request> {
    let Parsed { cli, programs, as_mpiexec, .. } = parse::parse(words.into(), variables)?;
    match &cli.action {
        Action::Run(options) => request::run(&cli.global, options, &programs, as_mpiexec, variables),
        Action::Restart(options) => request::restart(&cli.global, options, variables),
        other => panic!("{other:?} launches nothing"),
    }
}

/// Splits a line into its words and the variables that precede them, as a shell does.
fn split(line: &str) -> (Vec<OsString>, Variables) {
    let words = shlex::split(line).unwrap();
    let set: Vec<_> = words.iter().map_while(|word| word.split_once('=')).map(|(a, b)| (a.into(), b.into())).collect();
    (words[set.len()..].iter().map(Into::into).collect(), Variables(set))
}

fn try_request(line: &str) -> Result<Request> {
    let (words, variables) = split(line);
    request_of(words, &variables)
}

#[track_caller]
fn request(line: &str) -> Request {
    try_request(line).unwrap()
}

#[track_caller]
fn job(line: &str) -> Job {
    match request(line).start {
        Start::Run { job, .. } => *job,
        other => panic!("{other:?}"),
    }
}

#[track_caller]
fn refused(line: &str, cause: &str) {
    let message = format!("{:#}", try_request(line).unwrap_err());
    assert!(message.contains(cause) && !message.contains('\n'), "{message}");
}

/// Returns the names of the ranks' hosts, joined in rank order.
fn placement(line: &str) -> String {
    let nodes = job(line).world.nodes;
    let mut ranks: Vec<_> = nodes.iter().flat_map(|node| node.ranks.iter().map(|rank| (rank, &*node.host))).collect();
    ranks.sort();
    ranks.into_iter().map(|(_, host)| host).collect()
}

fn environment(line: &str, program: usize) -> String {
    let set = job(line).world.programs.swap_remove(program).env;
    set.iter().map(|(name, value)| format!("{}={}", name.display(), value.display())).collect::<Vec<_>>().join(" ")
}

fn file(text: impl AsRef<[u8]>) -> (NamedTempFile, String) {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, text).unwrap();
    let path = file.path().display().to_string();
    (file, path)
}

#[test]
fn every_spelling_of_an_option_means_the_same() {
    for line in [
        "ckpt run --ckpoint-interval 3600 app",
        "ckpt run -ckpoint-interval=1h app",
        "/bin/mpirun ---CKPOINT-Interval 60m app",
        "HYDRA_CKPOINT_INTERVAL=3600 HYDRA_CKPOINT_INT=5 mpiexec app",
        "HYDRA_CKPOINT_INTERVAL= HYDRA_CKPOINT_INT=3600 restart",
        "HYDRA_CKPOINT_INTERVAL=bad ckpt -vv restart --ckpoint-interval=3600",
    ] {
        assert_eq!(request(line).settings.interval, Some(Interval::Every(Duration::from_secs(3600))), "{line}");
    }
}

#[test]
fn every_setting_has_a_flag_and_a_variable() {
    let ours = "interval=auto keep=3 criu=/c buffer=2G local=/l save=/s file-limit=1kB mtbf=1d on-term=1 \
                heartbeat=0.5 timeout=9 track=no gpu=no network=tcp";
    let mut flags = String::new();
    let mut variables = String::new();
    for (name, value) in ours.split(' ').filter_map(|pair| pair.split_once('=')) {
        flags += &format!("--ckpoint-{name}={value} ");
        variables += &format!("HYDRA_CKPOINT_{}={value} ", name.to_uppercase().replace('-', "_"));
    }
    flags +=
        "-max-restarts 2 -requeue -launcher ssh -launcher-exec rsh -launcher-args '-p 22' -iface lo -port-range 5:9";
    variables += "HYDRA_CKPOINT_MAX_RESTARTS=2 HYDRA_CKPOINT_REQUEUE=yes HYDRA_BOOTSTRAP=ssh HYDRA_LAUNCHER_EXEC=rsh \
                  HYDRA_LAUNCHER_EXTRA_ARGS='-p 22' HYDRA_IFACE=lo MPIEXEC_PORT_RANGE=5:9";
    let expected = Settings {
        interval: Some(Interval::Auto),
        keep: Some(3),
        criu: Some("/c".into()),
        buffer_bytes: Some(2 << 30),
        local: Some("/l".into()),
        save: Some(vec!["/s".into()]),
        file_limit: Some(1000),
        track: Some(false),
        gpu: Some(false),
        network: Some(ckpt_lib::fabric::NetworkChoice::Tcp),
        mtbf: Some(Duration::from_secs(86400)),
        on_term: Some(true),
        heartbeat: Some(Duration::from_millis(500)),
        stall_timeout: Some(Duration::from_secs(9)),
        max_restarts: Some(2),
        requeue: Some(true),
        starter: Some(Starter::Ssh),
        launcher_exec: Some("rsh".into()),
        launcher_args: Some(vec!["-p".into(), "22".into()]),
        iface: Some("lo".into()),
        port_range: Some((5, 9)),
    };
    assert_eq!(request(&format!("ckpt run {flags} app")).settings, expected);
    assert_eq!(request(&format!("{variables} restart")).settings, expected);
    assert_eq!(request("restart").settings, Settings::default());
    assert_eq!(request("HYDRA_CKPOINT_REQUEUE=1 restart --requeue=no").settings.requeue, Some(false));
    assert_eq!(request("HYDRA_CKPOINT_SAVE=/a:/b restart").settings.save.unwrap(), ["/a", "/b"]);
}

#[test]
fn options_end_at_the_program() {
    let programs = job("ckpt run -n 2 -wdir /w a -n 3 --help : -genv X : -- -b").world.programs;
    assert_eq!((programs[0].ranks, &programs[0].wdir), (2, &"/w".into()));
    assert_eq!(programs[0].argv, ["a", "-n", "3", "--help"]);
    assert_eq!(programs[1].argv, ["-b"]);
    assert_eq!(programs[1].wdir, std::env::current_dir().unwrap());
    assert_eq!(programs[0].env, [("X".into(), ":".into())]);
}

#[test]
fn ranks_are_placed_in_either_launchers_words() {
    let (_file, hosts) = file("a slots=2\nb slots=3\n");
    for (options, expected) in [
        ("-hosts a:2,b app", "aab"),
        ("-hosts a:2,b -np 5 app", "aabaa"),
        ("-hosts a,b -ppn 2 app", "aabb"),
        ("-H a,b -N 2 app", "aabb"),
        ("--host a --host b --map-by ppr:2:node:OVERSUBSCRIBE app", "aabb"),
        ("--host a:2,b:2 --map-by node --oversubscribe app", "abab"),
        ("-hosts a:2,b:2 -n 1 one : -n 2 two", "aab"),
        ("--host b -n 2 one : --host a,b two", "bbab"),
        (&format!("-f {hosts} app"), "aabbb"),
        (&format!("--hostfile {hosts} --host b app"), "bbb"),
    ] {
        assert_eq!(placement(&format!("mpirun {options}")), expected, "{options}");
    }
}

#[test]
fn hosts_come_from_the_strongest_source() {
    let (_host_file, in_file) = file("f\n");
    let (_config_file, in_config) = file("-hosts c\n");
    let mut line = "SLURM_JOB_NODELIST=s SLURM_TASKS_PER_NODE=2 mpiexec app".to_owned();
    assert_eq!(placement(&line), "ss");
    line = format!("HYDRA_HOST_FILE={in_file} {line}");
    assert_eq!(placement(&line), "f");
    line = format!("HYDRA_CONFIG_FILE={in_config} {line}");
    assert_eq!(placement(&line), "c");
    assert_eq!(placement(&line.replace("mpiexec", "mpiexec -host x")), "x");
    assert_eq!(describe(&request("SLURM_NODELIST=n[1-2] restart -ppn 3").hosts), "n1:3,n2:3");
    assert_eq!(request("restart").hosts, []);
}

#[test]
fn variables_are_filtered_and_layered_as_in_hydra() {
    assert_eq!(environment("A=1 B=2 C=3 mpiexec -genv B g -genv C=g -env C 'e=e' app", 0), "A=1 B=g C=e=e");
    assert_eq!(environment("A=1 B=2 mpiexec -genvlist A,Z one : -envlist B two", 0), "A=1");
    assert_eq!(environment("A=1 B=2 mpiexec -genvlist A,Z one : -envlist B two", 1), "B=2");
    assert_eq!(environment("A=1 mpiexec -genvnone one : -envall two", 1), "A=1");
    assert_eq!(
        environment("A=1 B1=2 C=3 mpirun -genvnone -x A -x 'B*' -x D= --mca btl tcp,self app", 0),
        "A=1 B1=2 D= OMPI_MCA_btl=tcp,self"
    );
    let outer = "SLURM_PROCID=0 SBATCH_X=1 DISPLAY=:0 PMI_RANK=3 PMIX_RANK=3 PMIX_MCA_gds=hash mpiexec";
    assert_eq!(environment(&format!("{outer} app"), 0), "PMIX_MCA_gds=hash");
    assert_eq!(environment(&format!("{outer} -launcher ssh app"), 0), "PMIX_MCA_gds=hash SBATCH_X=1 SLURM_PROCID=0");
    let allocated = "CUDA_VISIBLE_DEVICES=1 SLURM_JOB_ID=7 mpiexec -hosts a";
    assert_eq!(environment(&format!("{allocated} app"), 0), "CUDA_VISIBLE_DEVICES=1");
    assert_eq!(environment(&format!("{allocated} --ckpoint-gpu app"), 0), "");
}

#[test]
fn the_jobs_options_reach_the_job() {
    let full = job("mpiexec -hosts a:3 -mpi pmix -disable-auto-cleanup -usize SYSTEM --stdin 2 -l -outfile o.%r app");
    let world = full.world;
    assert_eq!((world.mpi, world.survive_deaths), (Mpi::OpenMpi, true));
    assert_eq!((world.universe_size, world.stdin_rank), (Some(3), Some(2)));
    assert_eq!(full.output.prepend.unwrap(), "[%r] ");
    assert_eq!(full.output.stdout_file.unwrap(), std::env::current_dir().unwrap().join("o.%r"));
    assert!(full.checkpoints && !job("HYDRA_CKPOINT_INTERVAL=5 mpiexec --no-ckpoint app").checkpoints);
    let spread = Binding::Parts { to: "core:2".parse().unwrap(), across: "socket".parse().unwrap() };
    assert_eq!(job("mpiexec -bind-to core:2 -map-by socket app").binding, spread);
    assert_eq!(job("mpirun --map-by socket:PE=2 app").binding, spread);
    assert_eq!(request("MPIEXEC_TIMEOUT=7 mpiexec app").timeout, Some(Duration::from_secs(7)));
    assert_eq!(request("MPIEXEC_TIMEOUT=-1 mpiexec app").timeout, None);
}

#[test]
fn hydras_old_checkpoint_lines_are_restarts_of_the_job_that_they_describe() {
    let restart = request("mpiexec -ckpointlib blcr -ckpoint-prefix /p -ckpoint-num 2 -n 4 ./app");
    assert!(matches!(restart.start, Start::Restart { num: Some(2), dry_run: false }));
    restart.expected.check(&job("mpiexec -n 4 ./app")).unwrap();
    assert!(restart.expected.check(&job("mpiexec -n 3 ./app")).unwrap_err().to_string().contains("has 3 ranks"));
    assert!(restart.expected.check(&job("mpiexec -n 4 ./b c")).unwrap_err().to_string().contains("`./b c`"));
    assert!(matches!(request("HYDRA_CKPOINT_PREFIX=/p mpiexec -n 4").start, Start::Restart { num: None, .. }));
    refused("mpiexec -n 4", "no program");
    refused("ckpt run --ckpoint-prefix /p", "ckpt restart");
}

#[test]
fn array_tasks_have_prefixes_of_their_own_that_outlast_the_job_id() {
    let folder = |line| request(line).prefix.directory().unwrap().file_name().unwrap().to_owned();
    assert_eq!(folder("SLURM_JOB_ID=5 ckpt run app"), "checkpoints");
    assert_eq!(folder("SLURM_JOB_ID=5 SLURM_ARRAY_TASK_ID=7 ckpt run app"), "checkpoints-7");
    assert_eq!(folder("SLURM_JOB_ID=6 SLURM_ARRAY_TASK_ID=7 restart"), "checkpoints-7");
    assert_eq!(folder("SLURM_ARRAY_TASK_ID=7 ckpt --ckpoint-prefix run run app"), "run");
}

#[test]
fn mistakes_get_one_line_with_the_cause() {
    for (line, cause) in [
        ("mpiexec -hostfiel h app", "no option -hostfiel; the nearest is -hostfile"),
        ("mpirun --rank-file o app", "no option --rank-file; the nearest is --rankfile"),
        ("ckpt resume", "use `ckpt restart`"),
        ("mpiexec -ckpoint-interval 1:30 app", "1:30:00"),
        ("mpiexec --nodes 2 app", "the job has 1"),
        ("srun --cpu-bind=mask_cpu:3 app", "not served"),
        ("ckpt -n 2 app", "go after `ckpt run`"),
        ("ckpt stop", "`ckpt checkpoint --stop`"),
        ("restart 2", "--ckpoint-num 2"),
        ("ckpt run --interval 5 app", "the nearest is --ckpoint-interval"),
        ("restart -genv A B", "`ckpt restart` has no option -genv"),
        ("mpiexec -genv A", "-genv needs a value"),
        ("mpiexec -n 2 -n 3 app", "multiple times"),
        ("mpiexec -n two app", "whole number"),
        ("mpiexec -n 1048576 a : b", "limit of 1048576 ranks"),
        ("mpiexec -n 2 : app", "section 1 names no program"),
        ("mpiexec -ckpoint-interval -5 app", "such as 3600"),
        ("mpiexec -ckpoint-interval 0 app", "such as 3600"),
        ("mpiexec -ckpoint-interval 1e300 app", "such as 3600"),
        ("HYDRA_CKPOINT_INT=soon mpiexec app", "HYDRA_CKPOINT_INT: invalid value 'soon'"),
        ("mpiexec -ckpoint-keep 0 app", "from 1"),
        ("mpiexec -ckpoint-deadline 2001-01-01T00:00:00Z app", "has passed"),
        ("mpiexec -ckpointlib dmtcp app", "criu, blcr"),
        ("mpiexec -launcher lsf app", "ssh, fork, slurm"),
        ("mpiexec -bind-to gpu app", "\"gpu\" is none of"),
        ("mpiexec -outfile-pattern %z app", "after %"),
        ("mpiexec -no-ckpoint -ckpoint-interval 5 app", "cannot be used with"),
        ("mpiexec -resume -ckpoint-num 1 app", "--resume takes the newest"),
        ("mpiexec --stdin 1 app", "whose last is 0"),
        ("mpiexec -hosts -oProxyCommand=x app", "not a host name"),
        ("mpiexec -f /no/such app", "host file /no/such: cannot read it"),
        ("mpiexec -host a x : -host b y : z", "z has no -host"),
    ] {
        refused(line, cause);
    }
}

#[test]
fn config_files_mean_the_same_however_they_were_saved() {
    let expected = job("mpiexec -hosts a,b -genv X 'y z' -n 1 one 1 : -n 2 two");
    for text in [
        "-hosts a,b -genv X 'y z' -n 1 one 1\n-n 2 two\n",
        "\u{feff}# it's a job\r\n\r\n-hosts a,b\r\n-genv X \"y z\"\r\n\t-n 1 \\ \r\n# one\r\n one\t1 # first\r\n-n 2 two",
        "-hosts c -genv X y\\ z -n 1 one 1 : -n 2 two \\",
    ] {
        let (_file, path) = file(text);
        assert_eq!(job(&format!("mpiexec -hosts a,b -configfile {path}")), expected, "{text}");
    }
}

#[test]
fn a_bad_config_file_is_refused_with_its_line() {
    for (text, cause) in [
        ("a\n-nq 2 b\n", "line 2: `ckpt run` has no option -nq"),
        ("a\n\n-n x b\n", "line 3: invalid value 'x'"),
        ("a 'b\n", "line 1: a quote is not closed"),
        ("-configfile x a\n", "cannot name another"),
        (&"a\n".repeat(1025), "limit of 1024 programs"),
    ] {
        let (_file, path) = file(text);
        refused(&format!("mpiexec -configfile {path}"), cause);
    }
    let (_file, path) = file("a\n");
    refused(&format!("mpiexec -configfile {path} b"), "both the command line and the config file");
}

fn documents() -> Vec<(String, String)> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("..");
    let pages = fs::read_dir(root.join("docs")).unwrap().map(|entry| entry.unwrap().path());
    let pages = pages.chain([root.join("README.md")]).filter(|path| path.extension() == Some("md".as_ref()));
    pages.map(|path| (path.display().to_string(), fs::read_to_string(path).unwrap())).collect()
}

#[test]
fn every_command_line_in_the_docs_parses() {
    let mut checked = 0;
    for (page, text) in documents() {
        let blocks = text.split("```").skip(1).step_by(2).filter(|block| block.starts_with("sh"));
        for line in blocks.collect::<String>().replace("\\\n", " ").lines().map(str::trim) {
            if ["ckpt ", "restart ", "mpiexec ", "mpirun "].iter().any(|start| line.starts_with(start)) {
                let (mut words, variables) = split(line.split(['|', '>', '<', '&', ';']).next().unwrap());
                if let Some(flag) = words.iter().position(|word| word.to_string_lossy().ends_with("-configfile")) {
                    words[flag + 1] = "/dev/null".into();
                }
                let problem = parse::parse(words.into(), &variables).err().filter(|error| !error.is::<clap::Error>());
                assert!(problem.is_none(), "{page}: {line}: {problem:?}");
                checked += 1;
            }
        }
    }
    assert!(checked > 10);
}

#[test]
fn the_reference_page_names_every_launch_option_and_its_variables() {
    let (_, page) = documents().into_iter().find(|(page, _)| page.ends_with("command-line.md")).unwrap();
    let top = grammar::command();
    let options = ["run", "restart"].into_iter().flat_map(|name| top.find_subcommand(name).unwrap().get_arguments());
    for long in options.filter_map(clap::Arg::get_long) {
        for name in option_variables::names_for(long).into_iter().chain([format!("--{long}")]) {
            assert!(page.contains(&name), "{name} is missing");
        }
    }
}

fn text() -> impl Strategy<Value = OsString> {
    let byte = prop_oneof![1..=255u8, prop::sample::select(&b" '\"$\n\\=-:%,"[..])];
    prop::collection::vec(byte, 0..12).prop_map(OsString::from_vec)
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 96, ..seeded() })]

    #[test]
    fn any_bytes_pass_through_unchanged(argument in text(), value in text(), folder in text()) {
        prop_assume!(argument != ":" && !folder.as_encoded_bytes().contains(&b'/'));
        let wdir: OsString = ["/x".into(), folder].into_iter().collect();
        let (mut words, variables) = split("mpiexec -env V");
        words.extend([value.clone(), "-wdir".into(), wdir.clone(), "app".into(), argument.clone()]);
        let Start::Run { job, .. } = request_of(words, &variables).unwrap().start else { unreachable!() };
        let program = &job.world.programs[0];
        prop_assert_eq!((&program.argv[1], &program.env[0].1, &program.wdir), (&argument, &value, &wdir));
    }

    #[test]
    fn any_command_line_gives_a_whole_job_or_an_error(picks in prop::collection::vec((any::<usize>(), text()), 0..7)) {
        let known: Vec<_> = "-n 2 0 : app -hosts a:2,b -ppn -env -x --map-by -bind-to --stdin -l -- -".split(' ').collect();
        let word = |(pick, text): (usize, OsString)| known.get(pick % (known.len() + 3)).map_or(text, Into::into);
        let words = ["mpiexec".into()].into_iter().chain(picks.into_iter().map(word)).collect();
        if let Ok(Request { start: Start::Run { job, .. }, .. }) = request_of(words, &Variables::default()) {
            let placed: usize = job.world.nodes.iter().map(|node| node.ranks.len()).sum();
            prop_assert_eq!(placed as u32, job.world.programs.iter().map(|program| program.ranks).sum::<u32>());
        }
    }

    #[test]
    fn quoted_words_in_a_config_file_come_back(words in prop::collection::vec("[ -~]{0,6}[a-z]", 0..4), junk in text()) {
        let top = grammar::command();
        let run = top.find_subcommand("run").unwrap();
        let line = format!("app {}\r\n", shlex::try_join(words.iter().map(String::as_str)).unwrap());
        let sections = config_file::parse(run, "file", line.as_bytes()).unwrap();
        prop_assert_eq!(&sections[0].argv[1..], &words.iter().map(OsString::from).collect::<Vec<_>>()[..]);
        if let Err(error) = config_file::parse(run, "file", junk.as_encoded_bytes()) {
            prop_assert!(error.to_string().starts_with("line "));
        }
    }
}
