//! One host of a test cluster, with its own network, mount, pid, UTS, IPC and time namespaces and a login service.

use super::setup::{SharedSetup, make_folder};
use crate::{
    Job, Launch, Outcome, Process, Signal,
    system::{clean_command, deadline, only_child, output_of, poll, start_keeper, wait_until},
};
use std::{
    fs,
    net::{Ipv4Addr, Ipv6Addr},
    os::unix::fs::chown,
    path::{Path, PathBuf},
    process::{Child, Command},
    sync::{Arc, Mutex},
};

#[derive(Clone, Copy, Debug, Default)]
pub struct HostOptions {
    /// The host is in 10.77.SUBNET.0/24 and fd77:SUBNET::/64. The switch routes between subnets.
    pub subnet: u8,
    /// Whether the host has a `/tmp` of its own. Other hosts share one.
    pub own_tmp: bool,
    /// This many seconds are added to the host's monotonic and boot clocks, as if it had been up that much longer.
    pub extra_uptime: u32,
}

/// A handle on a host, which is cheap to clone.
#[derive(Clone)]
pub struct Host(Arc<Machine>);

struct Machine {
    name: String,
    subnet: u8,
    /// The last part of the host's addresses, which no other host of the cluster has had.
    number: u8,
    /// The pid of the host's init, in the test's own pid namespace.
    init: i32,
    /// The process that keeps the host's namespaces alive. This is `None` once the host is dead.
    keeper: Mutex<Option<Child>>,
    setup: Arc<SharedSetup>,
}

impl Host {
    pub(super) fn boot(setup: &Arc<SharedSetup>, name: &str, number: u8, options: HostOptions) -> Self {
        let disk = setup.folder.join("disks").join(name);
        make_folder(&disk.join("tmp"), 0o1777);
        make_folder(&disk.join("local"), 0o755);
        chown(disk.join("local"), Some(setup.user.id), Some(setup.user.id)).unwrap();

        let mut unshare = setup.on_switch("unshare");
        unshare.args(["--net", "--uts", "--ipc", "--pid", "--time", "--fork", "--mount-proc", "--propagation=slave"]);
        unshare.args(["monotonic", "boottime"].map(|clock| format!("--{clock}={}", options.extra_uptime)));
        unshare.args(["sh", "-c", include_str!("host.sh"), "init"]).arg(&setup.folder);
        let keeper = start_keeper(unshare.args([name, &options.own_tmp.to_string()]));
        let init = only_child(keeper.id()).expect("the host has no init");
        let network = fs::read_link(format!("/proc/{init}/ns/net")).unwrap();
        setup.networks.lock().unwrap().insert(name.to_owned(), network);

        let keeper = Mutex::new(Some(keeper));
        let host = Self(Arc::new(Machine {
            name: name.into(),
            subnet: options.subnet,
            number,
            init,
            keeper,
            setup: setup.clone(),
        }));
        host.connect_to_switch();
        host.start_login_service();
        host
    }

    fn connect_to_switch(&self) {
        let Machine { name, subnet, number, init, setup, .. } = &*self.0;
        let v4 = self.ipv4();
        let v6 = self.ipv6();
        // A random address could look like a flow tag.
        let eth0 = format!("name eth0 address 02:77:00:00:01:{number:02x} netns {init}");
        let veth = format!("link add port{number} up master net{subnet} type veth peer {eth0}");
        output_of(setup.on_switch("ip").args(veth.split(' ')));
        let mut settings = format!(
            "link set lo up\nlink set eth0 up\naddress add {v6}/64 dev eth0 nodad\nroute add ::/0 via fd77:{subnet:x}::1\n"
        );
        if setup.options.ipv6_only {
            setup.append_to_etc("hosts", &format!("{v6} {name} {name}-v6\n"));
        } else {
            settings += &format!("address add {v4}/24 dev eth0\nroute add default via 10.77.{subnet}.1\n");
            setup.append_to_etc("hosts", &format!("{v4} {name}\n{v6} {name}-v6\n"));
        }
        self.root_shell(&format!("ip -batch - <<END\n{settings}END"));
        // The kernel takes its time to notice a carrier, and drops packets until then.
        let state = self.path("/sys/class/net/eth0/operstate");
        wait_until("the host's link", || fs::read_to_string(&state).is_ok_and(|state| state == "up\n"));
    }

    /// Moves the far end of the host's link from the cluster's switch into `other`, where it is called `name`.
    pub(crate) fn move_cable(&self, other: &Host, name: &str) {
        let port = format!("port{}", self.0.number);
        output_of(self.setup().on_switch("ip").args(["link", "set", &port, "netns", &other.0.init.to_string()]));
        other.root_shell(&format!("ip link set {port} name {name} up"));
    }

    fn start_login_service(&self) {
        let setup = self.setup();
        let ready = if setup.options.without_sshd {
            let socket = setup.folder.join("rsh").join(self.name());
            let _ = fs::remove_file(&socket);
            let user = setup.user.switch_to().join(" ");
            let folder = setup.folder.display();
            self.root_shell(&format!(
                "HOME={folder}/home {user} {folder}/bin/test-rsh --serve {socket:?} >/dev/null 2>&1 &"
            ));
            socket
        } else {
            self.root_shell("mkdir -m 755 /run/sshd && /usr/sbin/sshd -E /run/sshd.log");
            self.path("/run/login.pid")
        };
        wait_until("the host's login service", || ready.exists());
        self.mark_processes_as_services();
    }

    pub fn name(&self) -> &str {
        &self.0.name
    }

    pub fn ipv4(&self) -> Ipv4Addr {
        Ipv4Addr::new(10, 77, self.0.subnet, self.0.number)
    }

    /// Returns the host's IPv6 address, to which `NAME-v6` resolves.
    pub fn ipv6(&self) -> Ipv6Addr {
        Ipv6Addr::new(0xfd77, self.0.subnet.into(), 0, 0, 0, 0, 0, self.0.number.into())
    }

    /// Returns a path by which the test reaches a file as this host sees it, in its `/tmp` for instance.
    pub fn path(&self, absolute: impl AsRef<Path>) -> PathBuf {
        Path::new(&format!("/proc/{}/root", self.0.init)).join(absolute.as_ref().strip_prefix("/").unwrap())
    }

    /// Prepares a command line, which is split into words as a shell would but with no expansion.
    pub fn command(&self, line: &str) -> Launch {
        Launch::new(self, line)
    }

    pub fn start(&self, line: &str) -> Job {
        self.command(line).start()
    }

    #[track_caller]
    pub fn run(&self, line: &str) -> Outcome {
        self.command(line).run()
    }

    /// Runs a script as root, which must succeed, and returns its stdout.
    #[track_caller]
    pub fn root_shell(&self, script: &str) -> String {
        output_of(self.enter().args(["sh", "-ec", script]))
    }

    /// Gives the host a `/dev` of its own, with these character devices beside the usual ones. Each is a name, and a
    /// major and a minor number.
    pub fn add_devices(&self, devices: &[(&str, u32, u32)]) {
        let make = |(name, major, minor): &(&str, u32, u32)| {
            format!("mkdir -p -m 755 $(dirname /run/dev/{name}); mknod -m 666 /run/dev/{name} c {major} {minor}\n")
        };
        let made: String = devices.iter().map(make).collect();
        self.root_shell(&format!(
            "mkdir /run/dev
            mount -t tmpfs -o mode=755 tmpfs /run/dev
            cp -a /dev/null /dev/zero /dev/full /dev/random /dev/urandom /dev/tty /dev/ptmx /dev/fd /dev/std* /run/dev
            for folder in pts shm; do mkdir /run/dev/$folder; mount --rbind /dev/$folder /run/dev/$folder; done
            {made}mount --move /run/dev /dev"
        ));
    }

    /// Lists the processes that run here, apart from services.
    pub fn processes(&self) -> Vec<Process> {
        self.setup().processes().into_iter().filter(|process| process.host == self.name()).collect()
    }

    /// Marks the processes that run here now as the host's own services, which a job is not blamed for leaving.
    pub fn mark_processes_as_services(&self) {
        let running = self.processes();
        self.setup().services.lock().unwrap().extend(running.iter().map(|process| process.pid));
    }

    /// Silently drops every packet to or from the host. Its processes run on.
    pub fn cut_off(&self) {
        self.root_shell(
            "nft 'table inet cut {
                chain in { type filter hook input priority 0; iifname != lo drop; }
                chain out { type filter hook output priority 0; oifname != lo drop; }
            }'",
        );
    }

    pub fn reconnect(&self) {
        self.root_shell("nft delete table inet cut");
    }

    /// Kills every process of the host, for good. Its peers see their connections close, unless it
    /// was cut off first; that is how a power cut looks.
    pub fn kill(&self) {
        let Some(mut keeper) = self.0.keeper.lock().unwrap().take() else { return };
        let network = self.setup().networks.lock().unwrap().remove(self.name()).unwrap();
        // While it is open, the namespace's number cannot pass to another cluster's host.
        let _held = fs::File::open(format!("/proc/{}/ns/net", self.0.init));
        keeper.stdin = None;
        let ended = poll(deadline(), || {
            if keeper.try_wait().unwrap().is_some() {
                return true;
            }
            // Init's end waits until all the others are reaped, which a stopped `nsenter` would never do.
            let processes = Process::in_networks(&[(network.clone(), self.name())]);
            for wrapper in processes.iter().filter(|process| process.name == "nsenter") {
                wrapper.signal(Signal::SIGCONT);
            }
            false
        });
        assert!(ended || std::thread::panicking(), "{} does not die", self.name());
    }

    pub fn is_alive(&self) -> bool {
        self.0.keeper.lock().unwrap().is_some()
    }

    pub(crate) fn setup(&self) -> &Arc<SharedSetup> {
        &self.0.setup
    }

    /// Returns a command that runs its arguments on this host, as root.
    pub(crate) fn enter(&self) -> Command {
        assert!(self.is_alive(), "{} is dead", self.name());
        let mut command = clean_command("nsenter");
        command.args(["--net", "--mount", "--uts", "--ipc", "--pid", "--time", "--target", &self.0.init.to_string()]);
        command
    }
}
