//! Tests what any launcher must do: exit statuses, signals, stdin and output.

use ckpt_tests::{Cluster, Mpi, Signal, Steps, wait_until};
use std::{
    fs::{self, File},
    io::Read,
    process::Stdio,
    sync::{Arc, Mutex},
    thread,
};

/// A script that stands in for ssh, and starts nothing until the file `go` exists.
const SLOW_SSH: &str = "#!/bin/sh\necho waiting >started\nuntil [ -e go ]; do sleep 0.05; done\nexec ssh \"$@\"\n";

#[test]
fn the_status_is_the_first_failed_ranks_and_only_a_death_ends_the_others() {
    let cluster = Cluster::new(2);
    let run = |options: &str, script: &str| {
        cluster.command(&format!("ckpt run -hosts node1,node2 {options} sh -c")).arg(script).run()
    };
    let outlives = "if [ $PMI_RANK = 1 ]; then touch gone; exit 3; fi; until [ -e gone ]; do sleep 0.05; done; echo on";
    run("-print-all-exitcodes", outlives).assert_code(3).assert_stdout("on").assert_stderr("[node1] 0 [node2] 3");
    run("", "[ $PMI_RANK = 0 ] || { echo last words; kill -SEGV $$; }; sleep 1000")
        .assert_code(139)
        .assert_stdout("last words")
        .assert_stderr("rank 1 on node2 was killed by signal 11 (SIGSEGV); the job was ended");
    run("--timeout 1", "sleep 1000").assert_code(124).assert_stderr("timed out");
    assert_eq!(cluster.processes().iter().filter(|process| process.name == "ckpt").count(), 0);
    cluster.assert_nothing_left();
}

#[test]
fn signals_are_passed_on_and_a_second_interrupt_kills() {
    let cluster = Cluster::new(1);
    let script = "for s in INT QUIT TERM; do trap \"echo got $s\" $s; done; echo ready; while :; do sleep 1; done";
    let mut job = cluster.command("ckpt run -hosts node1 sh -c").arg(script).start();
    job.wait_for_stdout("ready");
    for (signal, name) in [(Signal::SIGINT, "INT"), (Signal::SIGQUIT, "QUIT"), (Signal::SIGTERM, "TERM")] {
        job.signal(signal);
        job.wait_for_stdout(&format!("got {name}"));
    }
    job.signal(Signal::SIGTSTP);
    job.wait_for_stderr("cannot be suspended");
    job.signal(Signal::SIGINT);
    job.wait().assert_code(130);
    cluster.assert_nothing_left();
}

#[test]
fn a_request_during_start_up_is_served_and_an_interrupt_then_starts_nothing() {
    let cluster = Cluster::new(1);
    cluster.script("slow-ssh", SLOW_SSH);
    let start = || {
        let job = cluster.start("ckpt run -hosts node1 --launcher-exec ./slow-ssh sleep 1000");
        wait_until("the stand-in for ssh", || fs::remove_file(cluster.path("started")).is_ok());
        job
    };
    let mut job = start();
    job.signal(Signal::SIGINT);
    job.wait().assert_code(130);
    cluster.assert_nothing_left();

    let mut job = start();
    job.signal(Signal::SIGUSR1);
    assert_eq!(cluster.run("ckpt status --json").json()["state"], "starting");
    cluster.write("go", "");
    job.wait_for_checkpoint(0);
}

#[test]
fn without_checkpoints_there_is_no_prefix() {
    let cluster = Cluster::new(0);
    let mut job = cluster.command("ckpt run --no-ckpoint sh -c 'echo ready; cat'").stdin(Stdio::piped()).start();
    job.wait_for_stdout("ready");
    job.signal(Signal::SIGUSR1);
    job.wait_for_stderr("--no-ckpoint");
    job.close_stdin();
    job.wait().assert_success();
    assert!(!cluster.path("checkpoints").exists());
}

#[test]
fn a_blocked_stdout_holds_up_only_the_output_and_a_closed_one_ends_the_job() {
    let cluster = Cluster::new(1);
    // The rank writes more than a pipe holds, so output from before the checkpoint is waiting.
    let script = "{ ckpt run -hosts node1 --ckpoint-timeout 5 sh -c 'seq 50000; touch full; exec yes'; echo status $? >&2; } \
                  | { until [ -e go ]; do sleep 0.05; done; head -n 50000 | tail -n 1; }";
    let mut job = cluster.command("sh -c").arg(script).start();
    wait_until("the output to back up", || cluster.path("full").exists());
    assert_eq!(cluster.run("ckpt status --json").json()["state"], "running");
    cluster.run("ckpt checkpoint").assert_code(125).assert_stderr("no progress for 5s");
    assert_eq!(cluster.checkpoints(), [0; 0]);
    cluster.write("go", "");
    job.wait().assert_stdout("50000").assert_stderr("status 141");
    cluster.assert_nothing_left();
}

#[test]
fn output_that_cannot_be_written_is_an_error() {
    let cluster = Cluster::new(0);
    cluster.run("sh -c 'ckpt run echo result >/dev/full'").assert_code(125).assert_stderr("output is lost: stdout");
}

/// A script that copies stdin to a file, and waits after line 20000 until the file `go` exists.
const COPY: &str = "#!/bin/bash\nwhile read -r line; do\n  echo \"$line\"\n  if [ \"$line\" = 20000 ]; then\n    \
                    echo halfway >&2\n    until [ -e go ]; do sleep 0.05; done\n  fi\ndone >copy\n";

fn numbered_lines() -> String {
    (1..=80_000).map(|line| format!("{line}\n")).collect()
}

#[test]
fn a_file_on_stdin_carries_on_where_the_checkpoint_left_it() {
    let cluster = Cluster::new(1);
    cluster.script("copy.sh", COPY);
    let input = cluster.write("input", numbered_lines());
    let mut job = cluster.command("ckpt run -hosts node1 ./copy.sh").stdin(File::open(&input).unwrap()).start();
    job.wait_for_stderr("halfway");
    job.checkpoint();
    cluster.write("go", "");
    job.wait().assert_success();
    cluster.run("restart --dry-run").assert_success().assert_stderr("restart with that file as stdin");
    cluster.command("restart").stdin(File::open(&input).unwrap()).run().assert_success();
    assert!(cluster.read("copy") == numbered_lines());
}

#[test]
fn a_pipe_on_stdin_is_given_again_after_a_rollback() {
    let cluster = Cluster::new(1);
    cluster.script("copy.sh", COPY);
    let mut job = cluster.command("ckpt run -hosts node1 --max-restarts 1 ./copy.sh").stdin(Stdio::piped()).start();
    let lines = numbered_lines();
    let (first, rest) = lines.split_at(lines.find("20001").unwrap());
    job.write_stdin(first);
    job.wait_for_stderr("halfway");
    job.checkpoint();
    cluster.write("go", "");
    job.write_stdin(rest);
    wait_until("the whole copy", || cluster.read("copy") == lines);
    assert!(cluster.processes_named("copy.sh")[0].signal(Signal::SIGKILL));
    job.wait_for_stderr("restarted from checkpoint 0");
    job.close_stdin();
    job.wait().assert_success();
    assert!(cluster.read("copy") == lines);
}

#[test]
fn piped_input_is_not_given_twice_nor_continued_in_silence() {
    let cluster = Cluster::new(0);
    let run = "ckpt run --resume sh -c 'read -r first; echo ready; until [ -e go ]; do sleep 0.05; done; cat'";
    cluster.script("whole.sh", &format!("#!/bin/sh\nprintf 'a\\nb\\n' | {run}\n"));
    let mut job = cluster.start("./whole.sh");
    job.wait_for_stdout("ready");
    // By the second checkpoint the launcher has long seen the pipe's end.
    cluster.run("ckpt checkpoint").assert_success();
    cluster.run("ckpt checkpoint --stop").assert_success();

    let mut job = cluster.command(run).env("HYDRA_CKPOINT_PREFIX", "open").stdin(Stdio::piped()).start();
    job.write_stdin("a\n");
    job.wait_for_stdout("ready");
    job.checkpoint();
    job.kill();
    cluster.write("go", "");
    assert_eq!(cluster.run("./whole.sh").assert_success().stdout, "b\n");
    cluster.run("restart --ckpoint-prefix open").assert_success().assert_stderr("2 bytes of a pipe");
}

#[test]
fn output_files_end_up_as_after_one_run_and_what_is_cut_off_is_kept() {
    let cluster = Cluster::new(0);
    let app = Steps::new(Mpi::None);
    cluster.write("out.0", "from another job, and longer than anything that this one writes\n".repeat(20));
    cluster.hold_at(3);
    let mut job = cluster.start(&format!("ckpt run -l -outfile-pattern out.%r {app}"));
    wait_until("step 3", || cluster.read("out.0").contains("step 3 done"));
    job.checkpoint();
    cluster.release();
    job.wait().assert_success();
    let whole = cluster.read("out.0");
    assert!(whole.starts_with("[0] start\n[0] step 1 done\n") && whole.contains(&app.checksum(1)), "{whole}");

    cluster.run("restart --dry-run").assert_stdout("out.0: cut back");
    let restarted = cluster.run("restart");
    assert_eq!((restarted.assert_success().stdout.as_str(), cluster.read("out.0")), ("", whole.clone()));
    let kept = restarted.stderr.split('"').find(|part| part.contains("displaced")).unwrap();
    assert_eq!(fs::read_to_string(kept).unwrap(), whole[whole.find("[0] step 4").unwrap()..]);
}

/// Runs a script in a shell with job control on a terminal, and returns the keyboard and the screen.
fn on_a_terminal(cluster: &Cluster, script: &str) -> (ckpt_tests::Job, File, impl Fn() -> String + use<>) {
    let terminal = nix::pty::openpty(None, None).unwrap();
    let shell = cluster.command("setsid --wait --ctty sh -c 'exec bash -mc \"$0\" >&0 2>&0'").arg(script);
    let job = shell.env("TERM", "xterm").stdin(terminal.slave).start();
    let keyboard = File::from(terminal.master);
    let screen = Arc::new(Mutex::new(Vec::new()));
    let mut from = keyboard.try_clone().unwrap();
    let to = screen.clone();
    thread::spawn(move || {
        let mut bytes = [0; 4096];
        while let Ok(count @ 1..) = from.read(&mut bytes) {
            to.lock().unwrap().extend(&bytes[..count]);
        }
    });
    (job, keyboard, move || String::from_utf8_lossy(&screen.lock().unwrap()).into_owned())
}

#[test]
fn a_launcher_in_the_background_runs_on_and_reads_the_terminal_once_in_front() {
    use std::io::Write;
    let cluster = Cluster::new(0);
    let script = "ckpt run sh -c 'echo ready; read -r line; echo got $line' & until [ -e go ]; do sleep 0.05; done; fg";
    let (mut job, mut keyboard, screen) = on_a_terminal(&cluster, script);
    keyboard.write_all(b"typed\n").unwrap();
    wait_until("the rank", || screen().contains("ready"));
    cluster.run("ckpt checkpoint").assert_success();
    cluster.write("go", "");
    wait_until("the line to be read", || screen().contains("got typed"));
    job.wait().assert_success();
}

#[test]
fn a_long_restart_shows_a_bar_on_a_terminal() {
    let cluster = Cluster::new(1);
    cluster.script("slow-ssh", SLOW_SSH);
    let mut job = cluster.start("ckpt run -hosts node1 sh -c 'echo ready; until [ -e go ]; do sleep 0.05; done'");
    job.wait_for_stdout("ready");
    cluster.run("ckpt checkpoint --stop").assert_success();
    let (mut job, _keyboard, screen) = on_a_terminal(&cluster, "NO_COLOR=1 restart --launcher-exec ./slow-ssh");
    wait_until("the bar", || screen().contains("restart from 0 ["));
    cluster.write("go", "");
    job.wait().assert_success();
    wait_until("the last line", || screen().contains("restarted from checkpoint 0"));
    assert!(!screen().contains("\x1b[36m"), "{:?}", screen());
}

#[test]
fn a_remote_command_in_the_users_ssh_settings_is_overridden() {
    let cluster = Cluster::new(1);
    cluster.head().root_shell("echo 'RemoteCommand tmux attach' >>/etc/ssh/ssh_config");
    cluster.run("ckpt run -hosts node1 hostname").assert_success().assert_stdout("node1");
}

#[test]
fn ssh_asks_for_no_password_where_nobody_could_answer() {
    let cluster = Cluster::new(1);
    cluster.mkdir("spy");
    cluster.script("spy/ssh", "#!/bin/sh\n/usr/bin/ssh -G \"$@\" >settings\nexec /usr/bin/ssh \"$@\"\n");
    cluster.run("setsid --wait sh -c 'PATH=$PWD/spy:$PATH ckpt run -hosts node1 true'").assert_success();
    assert!(cluster.read("settings").contains("batchmode yes"));
}
