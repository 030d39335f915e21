//! Tests connections to the launcher's ports from peers that do not know the job's secret.

use ckpt_tests::{Cluster, Mpi, Steps, deadline, wait_until};
use nix::sched::{CloneFlags, setns};
use std::{
    fs::{self, File},
    io::{Read, Write},
    net::{Ipv4Addr, Shutdown, TcpStream},
    thread,
};

const PROXY_PORT: u16 = 7000;
const COMMAND_PORT: u16 = 7001;
const CHALLENGE_BYTES: usize = 32;

/// Sends all kinds of nonsense, and returns more silent connections than the launcher has places for.
fn send_nonsense(port: u16) -> Vec<TcpStream> {
    let connect = || TcpStream::connect((Ipv4Addr::LOCALHOST, port));
    wait_until("the port to open", || connect().is_ok());
    let mut random = fastrand::Rng::with_seed(port.into());
    let mut noise = |count| std::iter::repeat_with(|| random.u8(..)).take(count).collect::<Vec<u8>>();
    // A proof made with a wrong secret is 48 bytes that look like any others.
    let wrong_secret = noise(48);
    let garbage = noise(1 << 20);
    let no_secret =
        [b"\x0e\0\0\0\xa1\x65Hello\xa1\x64node\0".as_slice(), b"\x13\0\0\0\xa1\x6aCheckpoint\xa1\x64stop\xf5"];
    for words in [&wrong_secret, &garbage, no_secret[0], no_secret[1], &[0xff; 4], b"GET / HTTP/1.0\r\n\r\n", b""] {
        let mut stream = connect().unwrap();
        stream.set_read_timeout(Some(deadline())).unwrap();
        // The launcher may hang up at any point.
        let _ = stream.write_all(words).and_then(|()| stream.shutdown(Shutdown::Write));
        let mut reply = Vec::new();
        let _ = stream.read_to_end(&mut reply);
        assert!(reply.len() <= CHALLENGE_BYTES, "a stranger was told {reply:?}");
    }
    (0..300).map(|_| connect().unwrap()).collect()
}

#[test]
fn strangers_gain_nothing_and_disturb_neither_the_start_nor_a_checkpoint() {
    let cluster = Cluster::new(2);
    let app = Steps::new(Mpi::None);
    cluster.script("slow-ssh", "#!/bin/sh\ntouch started\nuntil [ -e go ]; do sleep 0.05; done\nexec ssh \"$@\"\n");
    cluster.hold_at(3);
    let run = cluster.command(&format!("ckpt run -hosts node1 --launcher-exec ./slow-ssh {app}"));
    let mut job = run.env("MPIEXEC_PORT_RANGE", format!("{PROXY_PORT}:{COMMAND_PORT}")).start();
    wait_until("the stand-in for ssh", || cluster.path("started").exists());
    let network = File::open(format!("/proc/{}/ns/net", job.pid().unwrap())).unwrap();
    thread::scope(|scope| {
        // This thread's loopback becomes that of the cluster's head.
        scope.spawn(|| {
            setns(&network, CloneFlags::CLONE_NEWNET).unwrap();
            let _silent = send_nonsense(PROXY_PORT);
            cluster.write("go", "");
            job.wait_for_step(3);
            assert!(TcpStream::connect((Ipv4Addr::LOCALHOST, PROXY_PORT)).is_err(), "nobody is left to call");
            let _silent = send_nonsense(COMMAND_PORT);
            cluster.run("ckpt checkpoint").assert_success();
        });
    });
    cluster.release();
    let outcome = job.wait();
    assert_eq!(outcome.assert_checksum(&app.checksum(1)).stderr.lines().count(), 1, "only the checkpoint is reported");
    assert_eq!(cluster.checkpoints(), [0]);
}

/// The job's variables, its output and a partner's copy of its image all cross the link of node1.
#[test]
fn a_listener_on_the_network_reads_nothing_of_the_job() {
    const CAPTURE: &str = "import socket, sys
capture = socket.socket(socket.AF_PACKET, socket.SOCK_RAW, socket.htons(3))
capture.setsockopt(socket.SOL_SOCKET, 33, 1 << 28)  # SO_RCVBUFFORCE
capture.bind(('eth0', 0))
print('listening', flush=True)
packets = [b'']
while b'in the clear' not in packets[-1]:
    packets.append(capture.recv(1 << 17))
sys.stdout.buffer.write(b''.join(packets))";
    let cluster = Cluster::new(2);
    let mut capture = cluster.host("node1").command("python3 -c").arg(CAPTURE).as_root().start();
    capture.wait_for_stdout("listening");
    let local = cluster.local_disk();
    let run = cluster.command(&format!("ckpt run -hosts node1,node2 --ckpoint-local {} sh -c", local.display()));
    let mut job = run.arg("echo $WORDS; exec sleep 1000").env("WORDS", "a private matter").start();
    job.wait_for_stdout("a private matter");
    cluster.run("ckpt checkpoint --stop").assert_success();
    job.wait().assert_code(75);
    cluster.run("bash -c 'echo in the clear >/dev/udp/node1/9'").assert_success();

    let seen = capture.wait();
    assert!(seen.assert_success().stdout_bytes.len() > 1 << 20, "no image was captured");
    let pack = fs::read_dir(cluster.path("checkpoints/data")).unwrap().flatten().map(|entry| entry.path());
    let pack = fs::read(pack.filter(|path| path.extension().unwrap() == "pack").last().unwrap()).unwrap();
    for secret in [b"a private matter", &pack[pack.len() / 2..][..16]] {
        assert!(!seen.stdout_bytes.windows(secret.len()).any(|bytes| bytes == secret));
    }
}
