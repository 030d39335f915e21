//! Whether a host can carry a saved node.

use anyhow::{Result, bail};
use bytesize::ByteSize;
use ckpt_lib::host::{self, Facts};
use ckpt_lib::peers::{self, Peers};

/// Fails with the differences. With `force` they are only told to the user.
pub fn host(saved: &Facts, here: &Facts, memory_bytes: u64, force: bool, peers: &dyn Peers) -> Result<()> {
    let mut differences = differences(saved, here);
    let place = (host::boot_id()?, nix::unistd::gethostname()?);
    let needs = peers::share(peers, &(place.clone(), memory_bytes))?;
    let needed = needs.iter().filter(|need| need.0 == place).fold(0, |sum, need| need.1.saturating_add(sum));
    let available = ckpt_lib::memory::room::available_bytes()?;
    if needed > available {
        differences.push(format!(
            "the ranks placed on it need {} of memory, and it has {} free",
            ByteSize(needed),
            ByteSize(available)
        ));
    }
    match differences.join("; ") {
        none if none.is_empty() => {}
        some if force => peers.notice(format!("restarting by force, although {some}")),
        some => bail!("{some}. Choose other hosts, or try anyway with --force"),
    }
    Ok(())
}

fn differences(saved: &Facts, here: &Facts) -> Vec<String> {
    let mut differences = Vec::new();
    let missing: Vec<&str> = saved.cpu_features.difference(&here.cpu_features).map(String::as_str).collect();
    if !missing.is_empty() {
        differences.push(format!("its CPU lacks {}, which the job may be using", missing.join(", ")));
    }
    if series(&here.kernel) < series(&saved.kernel) {
        differences.push(format!("its kernel ({}) is older than the checkpoint's ({})", here.kernel, saved.kernel));
    }
    if (here.criu.0, here.criu.1) < (saved.criu.0, saved.criu.1) {
        differences.push(format!("its CRIU ({}) is older than the checkpoint's ({})", here.criu, saved.criu));
    }
    differences
}

/// A kernel's interface changes with its first two numbers only.
fn series(release: &str) -> Vec<u32> {
    release
        .split(|character: char| !character.is_ascii_digit())
        .take(2)
        .filter_map(|number| number.parse().ok())
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;
    use ckpt_lib::criu::Version;

    fn facts(features: &[&str], kernel: &str, criu: Version) -> Facts {
        Facts { cpu_features: features.iter().map(|&name| name.into()).collect(), kernel: kernel.into(), criu }
    }

    #[test]
    fn an_older_host_is_refused_with_each_difference_and_a_newer_one_is_not() {
        let old = facts(&["avx2"], "6.9.12-generic", Version(4, 2, 1));
        let new = facts(&["avx2", "avx512f"], "6.10-rc1", Version(4, 10, 0));
        assert_eq!(differences(&old, &new), [""; 0]);
        assert_eq!(differences(&old, &facts(&["avx2"], "6.9.1", Version(4, 2, 0))), [""; 0]);
        assert_eq!(
            differences(&new, &old),
            [
                "its CPU lacks avx512f, which the job may be using",
                "its kernel (6.9.12-generic) is older than the checkpoint's (6.10-rc1)",
                "its CRIU (4.2.1) is older than the checkpoint's (4.10.0)"
            ]
        );
    }
}
