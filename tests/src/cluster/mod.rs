//! A cluster of hosts on one machine. It changes nothing outside its own namespaces and folder, so
//! many run at once, and it goes away with the test, even if that is killed.

mod guest;
mod host;
mod setup;

pub use guest::{Guest, GuestOptions};
pub use host::{Host, HostOptions};
pub(crate) use setup::{SharedSetup, make_folder, write_file};

use crate::{
    Job, Launch, Outcome, Process,
    system::{deadline, install_program, output_of, poll},
    tools,
};
use serde_json::Value;
use std::{
    collections::BTreeSet,
    fs,
    os::unix::fs::chown,
    path::{Path, PathBuf},
    sync::{Arc, Mutex},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct ClusterOptions {
    /// Whether commands run as root. Otherwise they run as `tester`, an ordinary user with no capabilities.
    pub as_root: bool,
    /// Whether hosts have no IPv4 address but loopback.
    pub ipv6_only: bool,
    /// Whether hosts run a much cheaper stand-in for sshd, which `--launcher-exec test-rsh` reaches.
    pub without_sshd: bool,
    /// The options of the head and of the nodes that the cluster starts with.
    pub hosts: HostOptions,
}

/// A cluster of hosts named `head`, `node1`, `node2` and so on. Commands run on `head` unless told otherwise,
/// with `ckpt`, `restart`, `mpiexec` and `mpirun` first on their PATH.
pub struct Cluster {
    setup: Arc<SharedSetup>,
    /// Every host that has been booted, including those that are dead.
    hosts: Mutex<Vec<Host>>,
    subnets: Mutex<BTreeSet<u8>>,
}

impl Cluster {
    /// Boots the head and this many nodes, each with an sshd, for an ordinary user.
    pub fn new(nodes: usize) -> Self {
        Self::with(nodes, ClusterOptions::default())
    }

    pub fn as_root(nodes: usize) -> Self {
        Self::with(nodes, ClusterOptions { as_root: true, ..Default::default() })
    }

    pub fn with(nodes: usize, options: ClusterOptions) -> Self {
        let cluster =
            Self { setup: Arc::new(SharedSetup::create(options)), hosts: Mutex::default(), subnets: Mutex::default() };
        if options.without_sshd {
            install_program(&tools::build_folder().join("test-rsh"), &cluster.bin("test-rsh"));
        }
        cluster.add_host("head", options.hosts);
        for node in 1..=nodes {
            cluster.add_host(&format!("node{node}"), options.hosts);
        }
        cluster
    }

    /// Boots a host at a new address. It may take the name of a dead one, and then has its disks.
    pub fn add_host(&self, name: &str, options: HostOptions) -> Host {
        let subnet = options.subnet;
        if self.subnets.lock().unwrap().insert(subnet) {
            // With an address of its own, the bridge does not take that of a port, which may go away.
            let bridge = format!(
                "ip link add net{subnet} address 02:77:00:00:00:{subnet:02x} up type bridge mcast_snooping 0
                 ip address add 10.77.{subnet}.1/24 dev net{subnet}
                 ip address add fd77:{subnet:x}::1/64 dev net{subnet} nodad"
            );
            output_of(self.setup.on_switch("sh").args(["-ec", &bridge]));
        }
        let mut hosts = self.hosts.lock().unwrap();
        assert!(!hosts.iter().any(|host| host.name() == name && host.is_alive()), "{name} is already up");
        if hosts.iter().any(|host| host.name() == name) {
            self.forget_name(name);
        }
        let number = u8::try_from(hosts.len() + 10).expect("too many hosts");
        hosts.push(Host::boot(&self.setup, name, number, options));
        hosts.last().unwrap().clone()
    }

    /// Kills a host, destroys its disks, and takes its name out of the hosts file.
    pub fn remove_host(&self, name: &str) {
        self.host(name).kill();
        fs::remove_dir_all(self.setup.folder.join("disks").join(name)).unwrap();
        self.forget_name(name);
    }

    fn forget_name(&self, name: &str) {
        let path = self.setup.folder.join("etc/hosts");
        let names = [name.to_owned(), format!("{name}-v6")];
        let blank = |line: &str| {
            let names_host = line.split(' ').any(|word| names.iter().any(|name| name == word));
            if names_host { format!("{}\n", " ".repeat(line.len())) } else { format!("{line}\n") }
        };
        // The file is overwritten at the same length, so that a lookup at this moment still finds the other hosts.
        let text: String = fs::read_to_string(&path).unwrap().lines().map(blank).collect();
        let file = fs::OpenOptions::new().write(true).open(path).unwrap();
        std::os::unix::fs::FileExt::write_all_at(&file, text.as_bytes(), 0).unwrap();
    }

    #[track_caller]
    pub fn host(&self, name: &str) -> Host {
        let host = self.hosts.lock().unwrap().iter().rfind(|host| host.name() == name).cloned();
        host.unwrap_or_else(|| panic!("the cluster has no host {name}"))
    }

    pub fn head(&self) -> Host {
        self.host("head")
    }

    /// Prepares a command on the head, as [`Host::command`] does.
    pub fn command(&self, line: &str) -> Launch {
        self.head().command(line)
    }

    pub fn start(&self, line: &str) -> Job {
        self.command(line).start()
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.command(line).run()
    }

    /// Returns what `ckpt list --json` prints for the default prefix.
    #[track_caller]
    pub fn list(&self) -> Vec<Value> {
        self.run("ckpt list --json").assert_success().json().as_array().expect("the list is not an array").clone()
    }

    /// Returns the numbers of the checkpoints in [`list`](Self::list).
    #[track_caller]
    pub fn checkpoints(&self) -> Vec<u64> {
        self.list().iter().map(|checkpoint| checkpoint["num"].as_u64().expect("a checkpoint has no number")).collect()
    }

    /// Returns a path in the working folder, which all hosts share and the cluster's user owns.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.setup.work().join(name)
    }

    /// Returns a path in the folder that comes first on PATH.
    pub fn bin(&self, name: &str) -> PathBuf {
        self.setup.folder.join("bin").join(name)
    }

    /// Returns a folder that has the same path on every host, but lies on each host's own disk.
    pub fn local_disk(&self) -> PathBuf {
        self.setup.folder.join("local")
    }

    /// Returns the uid of the cluster's user, which is also its gid.
    pub fn uid(&self) -> u32 {
        self.setup.user.id
    }

    /// Writes a file of the user's in the working folder.
    pub fn write(&self, name: impl AsRef<Path>, contents: impl AsRef<[u8]>) -> PathBuf {
        let path = self.path(name);
        write_file(&path, contents, 0o644);
        self.give_to_user(path)
    }

    #[track_caller]
    pub fn read(&self, name: impl AsRef<Path>) -> String {
        let path = self.path(name);
        fs::read_to_string(&path).unwrap_or_else(|error| panic!("cannot read {path:?}: {error}"))
    }

    pub fn mkdir(&self, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        make_folder(&path, 0o755);
        self.give_to_user(path)
    }

    /// Writes an executable file. `text` starts with its own `#!` line.
    pub fn script(&self, name: impl AsRef<Path>, text: &str) -> PathBuf {
        let draft = tempfile::NamedTempFile::new_in(&self.setup.folder).unwrap();
        fs::write(&draft, text).unwrap();
        self.install(draft.path(), name)
    }

    /// Copies a file, of the checkout for instance, into the working folder, and makes it executable.
    pub fn install(&self, from: impl AsRef<Path>, name: impl AsRef<Path>) -> PathBuf {
        let path = self.path(name);
        install_program(from.as_ref(), &path);
        self.give_to_user(path)
    }

    fn give_to_user(&self, path: PathBuf) -> PathBuf {
        chown(&path, Some(self.uid()), Some(self.uid())).unwrap();
        path
    }

    /// Mounts a file system of this size in the working folder, on all hosts. The test itself sees
    /// its contents only through [`Host::path`].
    pub fn small_disk(&self, name: &str, bytes: u64) -> PathBuf {
        let path = self.mkdir(name);
        let options = format!("size={bytes},mode=755,uid={0},gid={0}", self.uid());
        output_of(self.setup.on_switch("mount").args(["-t", "tmpfs", "-o", &options, "tmpfs"]).arg(&path));
        path
    }

    /// Adds the user to a new group, for commands and logins from now on.
    pub fn join_group(&self, gid: u32) {
        self.setup.append_to_etc("group", &format!("group{gid}:x:{gid}:{}\n", self.setup.user.name));
    }

    /// Lists the processes that run on any host, apart from services.
    pub fn processes(&self) -> Vec<Process> {
        self.setup.processes()
    }

    /// Lists the processes with this name, such as the ranks of `steps`.
    pub fn processes_named(&self, name: &str) -> Vec<Process> {
        self.processes().into_iter().filter(|process| process.name == name).collect()
    }

    /// Waits for every process but the services to end, and checks that no shared memory stays behind.
    #[track_caller]
    pub fn assert_nothing_left(&self) {
        assert!(poll(deadline(), || self.processes().is_empty()), "left running:\n{}", self.setup.describe_processes());
        let hosts = self.hosts.lock().unwrap().clone();
        for host in hosts.iter().filter(|host| host.is_alive()) {
            let files: Vec<_> =
                fs::read_dir(host.path("/dev/shm")).unwrap().flatten().map(|file| file.file_name()).collect();
            assert!(files.is_empty(), "left in /dev/shm on {}: {files:?}", host.name());
        }
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        let hosts = self.hosts.get_mut().unwrap_or_else(|poisoned| poisoned.into_inner());
        hosts.iter().for_each(Host::kill);
    }
}
