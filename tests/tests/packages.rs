//! Each kind of install runs the main job with the source tree out of sight.

use ckpt_tests::{Cluster, Mpi, Steps, require, tools};
use std::{
    env, fs,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
    process::Command,
};

/// Runs a bash script outside the cluster, with `arguments` as `$1` and so on.
#[track_caller]
fn bash(script: &str, arguments: &[&Path]) -> String {
    let mut command = Command::new("bash");
    let output = command.args(["-euo", "pipefail", "-c", script, "bash"]).args(arguments).output().unwrap();
    assert!(
        output.status.success(),
        "{script}\n{}",
        String::from_utf8_lossy(&[&output.stdout[..], &output.stderr].concat())
    );
    String::from_utf8(output.stdout).unwrap()
}

/// Packs the binaries under test, and returns the package whose name ends so.
fn package(cluster: &Cluster, ending: &str) -> PathBuf {
    let ckpt = tools::ckpt();
    let output = cluster.path("packages");
    let script = r#""$1/packaging/build.sh" --binaries "$2" --criu "$3" "$4""#;
    let paths = bash(script, &[tools::checkout(), ckpt.parent().unwrap(), tools::criu().parent().unwrap(), &output]);
    paths.lines().find(|path| path.ends_with(ending)).unwrap().into()
}

/// Runs the main job from the install in `prefix`. `criu_folder` is where that must find CRIU by itself.
fn run_the_main_job(cluster: &Cluster, prefix: &Path, criu_folder: &Path) {
    let app = Steps::new(Mpi::Mpich5);
    let program = cluster.install(app.path(), "app");
    let checksum = app.checksum(4);
    for name in ["ckpt", "restart"] {
        fs::remove_file(cluster.bin(name)).unwrap();
    }
    for host in ["head", "node1", "node2"] {
        cluster.host(host).root_shell(&format!("mount -t tmpfs none '{}'", tools::checkout().display()));
    }
    let path = format!("{}/bin:/usr/bin:/bin", prefix.display());
    let installed = |line: &str| cluster.command(line).env("PATH", &path).env_remove("HYDRA_CKPOINT_CRIU");

    // The set-up script is there, and finds its work done.
    installed("ckpt setup-criu").arg(criu_folder).run().assert_success().assert_stdout("criu/criu\n");
    cluster.write("hosts", "node1:2\nnode2:2\n");
    cluster.hold_at(3);
    let mut job = installed("ckpt run --ckpoint-interval 3600 -f hosts -n 4").arg(program).start();
    job.wait_for_step(3);
    job.checkpoint();
    job.kill();
    cluster.assert_nothing_left();
    cluster.release();
    installed("restart --ckpoint-num 0").run().assert_resumed_after(3).assert_checksum(&checksum);
}

/// Checks what all packages hold besides the binaries.
fn check_the_rest(cluster: &Cluster, prefix: &Path) {
    let criu_terms = ["lib/ckpt/criu/SOURCES", "lib/ckpt/criu/root/usr/share/doc/criu/copyright"];
    for file in ["include/ckpt.h", "share/doc/ckpt/LICENSE"].into_iter().chain(criu_terms) {
        assert!(fs::metadata(prefix.join(file)).unwrap().len() > 0, "{file}");
    }
    bash(r#"test -s "$1"/share/zsh/*/_ckpt"#, &[prefix]);
    assert!(!prefix.join("bin/mpiexec").exists());
    let mpiexec = prefix.join("lib/ckpt/bin/mpiexec");
    cluster.command("").arg(mpiexec).arg("-info").run().assert_stdout("Checkpointing libraries available:");
    for page in ["ckpt-run", "restart"] {
        assert!(bash(&format!(r#"zcat "$1/share/man/man1/{page}.1.gz""#), &[prefix]).contains("HYDRA_CKPOINT_NUM"));
    }
    let complete = r#"source "$1/share/bash-completion/completions/ckpt"
        COMP_WORDS=(ckpt run --ckpoint-int) COMP_CWORD=2; _ckpt ckpt --ckpoint-int run; echo "${COMPREPLY[@]}""#;
    assert_eq!(bash(complete, &[prefix]), "--ckpoint-interval\n");
}

fn unpack_tarball(cluster: &Cluster) -> PathBuf {
    let prefix = cluster.mkdir("unpacked");
    bash(r#"tar -xzf "$1" --strip-components=1 -C "$2""#, &[&package(cluster, ".tar.gz"), &prefix]);
    prefix
}

#[test]
fn the_tarball_runs_the_main_job_and_its_module_loads() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let prefix = unpack_tarball(&cluster);
    check_the_rest(&cluster, &prefix);
    let load = r#"set +u; source /usr/share/lmod/lmod/init/bash
        mkdir "$2/ckpt"; ln -s "$1"/share/modulefiles/ckpt/*.lua "$2/ckpt"
        module use "$2"; module load ckpt; command -v restart"#;
    assert_eq!(Path::new(bash(load, &[&prefix, &cluster.mkdir("modules")]).trim_end()), prefix.join("bin/restart"));
    run_the_main_job(&cluster, &prefix, &prefix.join("lib/ckpt/criu"));
}

#[test]
fn the_tarball_runs_the_main_job_with_nothing_but_glibc_2_28_and_a_shell() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(0);
    let prefix = unpack_tarball(&cluster);
    assert!(!bash(r#"readelf --dynamic "$1"/bin/*"#, &[&prefix]).contains("PATH"), "a binary has a search path");
    let root = cluster.path("../old-root");
    bash(include_str!("../old-root.sh"), &[&root, &tools::folder(), &tools::checkout().join("tests/programs")]);
    let enter = r#"cd "$0"
        mount --bind . .; cd "$0"
        for folder in /proc /sys /dev "$WORK" "$TOOLS/mpich5"; do mkdir -p ".$folder"; mount --rbind "$folder" ".$folder"; done
        cp /etc/passwd /etc/group /etc/hosts /etc/nsswitch.conf etc
        pivot_root . tmp; export PATH="$WORK/unpacked/bin:/bin"; hash -r; umount -l /tmp; cd "$WORK"
        exec nsenter -F -S "$USER_ID" -G "$USER_ID" "$@""#;
    let in_old_root = |line: &str| {
        let command = cluster.command("unshare --mount sh -ec").arg(enter).arg(&root).args(line.split(' ')).as_root();
        let command = command.env("TOOLS", tools::folder()).env("WORK", cluster.path(""));
        command.env("USER_ID", cluster.uid().to_string()).env_remove("HYDRA_CKPOINT_CRIU")
    };
    in_old_root("/lib64/libc.so.6").run().assert_stdout("version 2.28");
    in_old_root("id -u").run().assert_stdout(&cluster.uid().to_string());

    cluster.hold_at(3);
    let mut job = in_old_root("ckpt run -launcher fork -hosts one:2,two:2 -n 4 steps").start();
    job.wait_for_step(3);
    job.checkpoint();
    cluster.crash(job);
    cluster.release();
    in_old_root("restart").run().assert_resumed_after(3).assert_checksum(&Steps::new(Mpi::None).checksum(4));
}

#[test]
fn the_rpm_runs_the_main_job() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let root = cluster.mkdir("root");
    let install = r#"rpm --root "$2" --install --nodeps "$1"; rpm --query --package --requires "$1" | grep -v ^rpmlib"#;
    let needs = bash(install, &[&package(&cluster, ".rpm"), &root]);
    assert_eq!(needs, "glibc >= 2.28\n");
    check_the_rest(&cluster, &root.join("usr"));
    run_the_main_job(&cluster, &root.join("usr"), &root.join("usr/lib/ckpt/criu"));
}

#[test]
fn setup_criu_refuses_a_version_that_is_not_to_be_had_and_keeps_the_one_that_is_there() {
    let folder = tempfile::tempdir().unwrap();
    let script = r#"cp -RT "$2" "$3/criu"
        ! CKPT_CRIU_VERSION=0.1 "$1" setup-criu "$3/criu" 2>&1; ls "$3"; "$3/criu/criu" --version"#;
    let output = bash(script, &[&tools::ckpt(), tools::criu().parent().unwrap(), folder.path()]);
    assert!(output.contains("cannot get CRIU 0.1") && output.contains("\ncriu\nVersion: 4."), "{output}");
}

#[test]
fn the_deb_runs_the_main_job() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let root = cluster.mkdir("root");
    // With a copy of the system's list of packages, dpkg checks the dependencies but changes only `root`.
    let install = r#"mkdir -p "$2/var/lib/dpkg"; cp /var/lib/dpkg/status "$2/var/lib/dpkg"
        PATH=$PATH:/usr/sbin:/sbin dpkg --root="$2" --log=/dev/null --install "$1""#;
    bash(install, &[&package(&cluster, ".deb"), &root]);
    check_the_rest(&cluster, &root.join("usr"));
    run_the_main_job(&cluster, &root.join("usr"), &root.join("usr/lib/ckpt/criu"));
}

#[test]
fn cargo_install_from_a_git_url_runs_the_main_job() {
    require!(Mpi::Mpich5);
    let cluster = Cluster::new(2);
    let prefix = cluster.mkdir("installed");
    let scratch = tempfile::tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    let log = bash(
        include_str!("../cargo-install.sh"),
        &[env!("CARGO").as_ref(), tools::checkout(), scratch.path(), &prefix],
    );
    for package in ["ckpt", "ckpt-lib", "ckpt-storage"] {
        assert!(log.contains(&format!("Compiling {package} v")), "{package} did not come from the repository:\n{log}");
    }
    scratch.close().unwrap();
    let home = cluster.run("printenv HOME").stdout;
    let criu_folder = Path::new(home.trim_end()).join(".local/share/ckpt/criu");
    fs::create_dir_all(criu_folder.parent().unwrap()).unwrap();
    symlink(tools::criu().parent().unwrap(), &criu_folder).unwrap();
    run_the_main_job(&cluster, &prefix, &criu_folder);
}
