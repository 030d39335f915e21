//! A host with a kernel of its own: an emulated guest on the cluster's switch, which the head reaches by ssh.
//!
//! The first guest serves the working folder to all of them by NFS. It is not the folder that other hosts see.

use super::{Cluster, setup::write_file};
use crate::{
    Host, Job, Launch, Outcome,
    system::{output_of, start_keeper, wait_until},
    tools,
};
use std::{fs, path::PathBuf, process::Child, thread};

/// The last part of the first guest's address.
const FIRST_NUMBER: usize = 201;

#[derive(Clone, Copy, Debug)]
pub struct GuestOptions {
    /// 5.10, 6.1 or 6.12.
    pub kernel: &'static str,
    /// QEMU's name for the processor model.
    pub cpu: &'static str,
}

impl GuestOptions {
    pub const fn with_kernel(kernel: &'static str) -> Self {
        Self { kernel, cpu: "Haswell" }
    }
}

/// A guest named `guest1`, `guest2` and so on. Dropping it cuts its power.
pub struct Guest {
    name: String,
    head: Host,
    console: PathBuf,
    /// The guest ends when this process's stdin closes.
    keeper: Child,
}

impl Cluster {
    /// Boots guests that mount their working folder with this version of NFS. Compile their programs first.
    pub fn boot_guests<const N: usize>(&self, nfs_version: &str, options: [GuestOptions; N]) -> [Guest; N] {
        // Guests cache this machine's files, so all that they need is written before the first one boots.
        self.setup.append_to_etc("passwd", "_rpc:x:101:65534::/run/rpcbind:/bin/false\n");
        for index in 0..N {
            self.setup.append_to_etc("hosts", &format!("10.77.0.{} guest{}\n", FIRST_NUMBER + index, index + 1));
        }
        let exports = self.setup.environment().into_iter().map(|(name, value)| format!("export {name:?}={value:?}\n"));
        write_file(
            &self.bin("profile"),
            format!("set -e\n{}cd {:?}\n", String::from_iter(exports), self.path("")),
            0o644,
        );
        let programs = tools::folder().join("guest/programs");
        for (folder, name) in [("bin", "quota"), ("sbin", "setquota")] {
            let wrapper = format!(
                "#!/bin/sh\nLD_LIBRARY_PATH={programs:?}/usr/lib/x86_64-linux-gnu exec {programs:?}/usr/{folder}/{name} \"$@\"\n"
            );
            write_file(&self.bin(name), wrapper, 0o755);
        }

        let guests = std::array::from_fn(|index| Guest::boot(self, index, options[index], nfs_version));
        for guest in &guests {
            wait_until(&format!("{} to boot", guest.name), || guest.has_booted());
        }
        guests
    }
}

impl Guest {
    fn boot(cluster: &Cluster, index: usize, options: GuestOptions, nfs_version: &str) -> Self {
        let setup = &cluster.setup;
        let name = format!("guest{}", index + 1);
        let number = FIRST_NUMBER + index;
        let tap = format!("ip tuntap add {name} mode tap; ip link set {name} up master net0");
        output_of(setup.on_switch("sh").args(["-ec", &tap]));

        let console = setup.folder.join(format!("{name}.log"));
        let scripts = tools::checkout().join("tests/guest");
        let mut boot = setup.on_switch("unshare");
        boot.args(["--pid", "--fork", "sh", "-c", r#""$@" >"$0" 2>&1 & echo ready; exec cat >/dev/null"#]);
        boot.arg(&console).arg(scripts.join("boot.sh")).arg(options.kernel).arg(scripts.join("node.sh"));
        boot.arg(&setup.folder).args([&name, &format!("10.77.0.{number}"), nfs_version]);
        boot.env("CKPT_TEST_TOOLS", tools::folder()).env("CKPT_GUEST_CPU", options.cpu).env("CKPT_GUEST_TAP", &name);
        boot.env("CKPT_GUEST_MAC", format!("02:77:00:00:01:{number:02x}"));
        let keeper = start_keeper(boot.current_dir("/"));
        Self { name, head: cluster.head(), console, keeper }
    }

    fn has_booted(&self) -> bool {
        let console = fs::read_to_string(&self.console).unwrap_or_default();
        assert!(!console.contains("node.sh has failed"), "{} does not boot", self.name);
        console.contains("node.sh is ready")
    }

    /// Starts a line of shell as the cluster's user. The job is the head's ssh, so signals do not reach the guest.
    pub fn start(&self, line: &str) -> Job {
        self.command(self.head.setup().user.name, line).start()
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.start(line).wait()
    }

    /// Runs a script as root, which must succeed.
    #[track_caller]
    pub fn root_shell(&self, script: &str) {
        self.command("root", script).run().assert_success();
    }

    /// Gives the guest a Soft-RoCE device, which its users may open.
    pub fn add_rdma_device(&self, name: &str) {
        let load = "/var/tmp/modprobe --all rdma_rxe rdma_ucm";
        self.root_shell(&format!("{load}; rdma link add {name} type rxe netdev eth0; chmod 666 /dev/infiniband/*"));
    }

    /// How many packets the guest's RDMA devices have sent, by their own counters.
    pub fn rdma_packets(&self) -> u64 {
        let counters = self.run("cat /sys/class/infiniband/*/ports/1/hw_counters/sent_pkts");
        counters.assert_success().stdout.lines().map(|count| count.parse::<u64>().unwrap()).sum()
    }

    /// Does as [`Cluster::hold_at`]. Other guests may not see it for a minute, unless it is done there too.
    pub fn hold_at(&self, step: u64) {
        self.run(&format!("ln -sfn {step} gate")).assert_success();
    }

    fn command(&self, user: &str, script: &str) -> Launch {
        let profile = self.head.setup().folder.join("bin/profile");
        self.head.command(&format!("ssh {user}@{}", self.name)).arg(format!(". {}; {script}", profile.display()))
    }
}

impl Drop for Guest {
    fn drop(&mut self) {
        // Waiting closes the keeper's stdin first.
        let _ = self.keeper.wait();
        if thread::panicking() {
            eprintln!("--- the console of {}\n{}", self.name, fs::read_to_string(&self.console).unwrap_or_default());
        }
    }
}
