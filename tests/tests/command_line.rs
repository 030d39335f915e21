//! Tests the command line, from the shell to the ranks.

use ckpt_tests::{Cluster, Mpi, Outcome, Steps, require};
use std::{ffi::OsStr, os::unix::ffi::OsStrExt, process::Stdio};

/// A script that prints what a launcher tells a rank, and where the rank runs.
const REPORT: &str = r#"#!/bin/sh
echo "$PMI_RANK/$PMI_SIZE on $(hostname) $MPI_LOCALRANKID/$MPI_LOCALNRANKS in $(pwd -P) with [$*]" \
    "A=${A-unset} B=${B-unset} C=${C-unset} $GFORTRAN_UNBUFFERED_PRECONNECTED" \
    "$(grep Cpus_allowed_list /proc/self/status)"
echo "error from $PMI_RANK" >&2
"#;

fn sorted(text: &str) -> Vec<&str> {
    let mut lines: Vec<_> = text.lines().filter(|line| !line.starts_with("ckpt: ")).collect();
    lines.sort_unstable();
    lines
}

#[test]
fn hydra_and_ckpt_agree_on_placement_environment_and_output() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let report = cluster.script("report", REPORT).display().to_string();
    cluster.write("hosts", "# two hosts\nnode1:2\n\nnode2\n");
    cluster.write("config", format!("# two programs\n-n 1 -env C c {report} one\n-n 2 {report} \\\n two\n"));
    cluster.mkdir("sub");
    let hydra = Mpi::Mpich5.tool("mpiexec");
    for line in [
        "APP",
        "-np 3 APP 'two words' -n 5",
        "-hosts node1:2,node2 -n 5 -l APP",
        "-host node2,node1 -ppn 2 APP",
        "-hostfile hosts APP",
        "--MACHINEFILE=hosts -ppn 1 -n 3 -prepend-pattern '%r %h %p %g %%>' APP",
        "-hosts node1,node1,node2,node1 -n 6 APP",
        "-f hosts -genv B g -genv C=g -n 1 -env C e APP a : -n 3 -wdir /usr APP b",
        "-hosts node1 -genvnone APP : -envall APP",
        "-hosts node1 -genvlist A APP : -envnone APP",
        "-f hosts -configfile config",
        "HYDRA_HOST_FILE=hosts -launcher ssh -iface eth0 -wdir sub APP",
        "-n 3 -bind-to core APP",
        "-n 3 -bind-to rr APP",
        "HYDRA_BINDING=socket -n 2 APP",
        "-f hosts -outfile-pattern out.%r -errfile-pattern err.%h.%r APP",
    ] {
        let line = line.replace("APP", &report);
        let (variable, options) = line.split_once(' ').filter(|_| line.starts_with("HYDRA_")).unwrap_or(("", &line));
        let under = |launcher: &str| -> (Outcome, String) {
            // An open stdin spares Hydra from passing its end to a proxy that may have gone.
            let command = cluster.command(&format!("env A=a B=b {variable} {launcher} {options}"));
            let outcome = command.stdin(Stdio::piped()).run();
            (outcome, cluster.run("sh -c 'grep . out.* err.*; rm -f out.* err.*'").stdout)
        };
        let (theirs, their_files) = under(&hydra);
        let (ours, our_files) = under("mpiexec");
        assert!(theirs.assert_success().stdout.contains(" on ") || their_files.contains(" on "));
        assert_eq!(sorted(&ours.assert_success().stdout), sorted(&theirs.stdout), "{line}");
        assert_eq!(sorted(&ours.stderr), sorted(&theirs.stderr), "{line}");
        assert_eq!(our_files, their_files, "{line}");
    }
}

#[test]
fn open_mpis_spellings_work_under_mpirun() {
    let cluster = Cluster::new(2);
    cluster.write("hosts", "\u{feff}node1 slots=2\r\nnode2\tslots=2 # second");
    let line = "mpirun --hostfile hosts --map-by node --oversubscribe -np 3 -x A=1 --mca foo bar --tag-output \
                sh -c 'echo $(hostname) $A $OMPI_MCA_foo'";
    let expected = ["[1,0]<stdout>:node1 1 bar", "[1,1]<stdout>:node2 1 bar", "[1,2]<stdout>:node1 1 bar"];
    assert_eq!(sorted(&cluster.run(line).assert_success().stdout), expected);
}

#[test]
fn any_bytes_reach_a_remote_rank_unchanged() {
    let cluster = Cluster::new(1);
    let odd = OsStr::from_bytes(b"a b'c\"d$HOME`id`;\\\n*\xff\xfe");
    let folder = cluster.mkdir(odd);
    let script = "#!/bin/sh\nprintf '%s|' \"$0\" \"$@\" \"$SET\" \"$INHERITED\" \"$(pwd -P)\"\n";
    let program = cluster.script(folder.join(odd), script);
    let launch = cluster.command("ckpt run -hosts node1 -env SET").arg(odd).env("INHERITED", odd);
    let launch = launch.arg("--ckpoint-prefix").arg(folder.join("prefix")).arg("-wdir").arg(&folder);
    let outcome = launch.arg(&program).args([odd, "".as_ref()]).run();
    let expected =
        [program.as_os_str(), odd, "".as_ref(), odd, odd, folder.as_os_str(), "".as_ref()].join("|".as_ref());
    assert_eq!(OsStr::from_bytes(&outcome.assert_success().stdout_bytes), expected);
}

#[test]
fn binding_keeps_to_the_cpus_that_the_launcher_is_allowed() {
    let cluster = Cluster::new(0);
    let allowed = cluster.run("grep Cpus_allowed_list /proc/self/status").stdout;
    let last = allowed.trim_end().rsplit(['\t', '-', ',']).next().unwrap();
    let line = format!("taskset -c {last} ckpt run -n 2 -bind-to core grep Cpus_allowed_list /proc/self/status");
    assert_eq!(cluster.run(&line).assert_success().stdout, format!("Cpus_allowed_list:\t{last}\n").repeat(2));
    cluster.run("ckpt run -bind-to user:1000 true").assert_code(125).assert_stderr("CPU 1000");
}

#[test]
fn hydras_old_checkpoint_lines_run_and_restart() {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::Mpich4);
    let mpiexec = "mpiexec -ckpointlib blcr -ckpoint-prefix saved";
    cluster.hold_at(3);
    let mut job = cluster.start(&format!("{mpiexec} -ckpoint-interval 3600 -n 2 {app}"));
    job.wait_for_step(3);
    job.checkpoint();
    job.kill();
    cluster.assert_nothing_left();
    cluster.release();

    for (rest, cause) in [("2 -n 2", "checkpoint 2"), ("0 -n 3", "has 2 ranks"), ("0 -n 2 true", "not of the command")]
    {
        let refusal = cluster.run(&format!("{mpiexec} -ckpoint-num {rest}"));
        assert_eq!(refusal.assert_code(125).assert_stderr(cause).stdout, "");
    }
    for rest in [format!("-ckpoint-num 0 -n 2 {app}"), String::new()] {
        let restart = cluster.run(&format!("{mpiexec} {rest}"));
        restart.assert_stderr("in place of BLCR").assert_resumed_after(3).assert_checksum(&app.checksum(2));
    }
}

#[test]
fn a_mistake_gets_one_line_and_starts_nothing() {
    let cluster = Cluster::new(0);
    cluster.write("hosts", "head\nhead 4\n");
    for (line, cause) in [
        ("ckpt run --ckpoint-interval soon touch ran", "such as 3600"),
        ("mpiexec -hostfiel hosts touch ran", "the nearest is -hostfile"),
        ("mpirun -f hosts touch ran", "host file hosts: line 2"),
        ("ckpt run -hosts -oProxyCommand=false touch ran", "not a host name"),
        ("restart --ckpoint-nun 1", "the nearest is --ckpoint-num"),
        ("ckpt lst", "the nearest is `list`"),
    ] {
        let outcome = cluster.run(line);
        outcome.assert_code(125).assert_stderr(cause);
        assert!(
            outcome.stderr.starts_with("ckpt: ") && outcome.stderr.lines().count() == 1 && outcome.stdout.is_empty()
        );
    }
    assert!(!cluster.path("ran").exists() && !cluster.path("checkpoints").exists());
}

#[test]
fn help_shows_examples_and_exit_statuses() {
    let cluster = Cluster::new(0);
    for line in ["ckpt --help", "ckpt help run", "mpiexec -help", "restart -h"] {
        cluster.run(line).assert_success().assert_stdout("Examples:").assert_stdout("125");
    }
    cluster.run("mpirun -version").assert_success().assert_stdout(env!("CARGO_PKG_VERSION"));
}

#[test]
fn quiet_verbose_and_no_color_decide_what_is_shown() {
    let cluster = Cluster::new(0);
    let run = "run -ckpointlib blcr -x UNSET true";
    let quiet = cluster.run(&format!("ckpt -q {run}")).assert_success().stderr.clone();
    assert_eq!(quiet, "ckpt: warning: -x UNSET passes nothing on: no such variable is set\n");
    let plain = cluster.run(&format!("ckpt {run}"));
    let verbose = cluster.run(&format!("ckpt -v {run}"));
    assert!(plain.assert_stderr("BLCR").stderr.lines().count() < verbose.stderr.lines().count());

    for line in [&format!("ckpt {run}"), "ckpt --help"] {
        let on_terminal = || cluster.command("script -qe /dev/null -c").arg(line).env("TERM", "xterm");
        assert!(on_terminal().run().stdout.contains("\x1b["));
        assert!(!on_terminal().env("NO_COLOR", "1").run().assert_success().stdout.contains("\x1b["));
    }
}
