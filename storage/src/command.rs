//! Running a program of the site's, which may hang on a server that does not answer.

use std::{
    io::{self, Read},
    process::{Command, ExitStatus, Stdio},
    thread,
    time::Duration,
};

/// Returns the status and the stdout of `command`. If that has not ended within `timeout`, it is killed.
pub(crate) fn output_within(command: &mut Command, timeout: Duration) -> io::Result<(ExitStatus, Vec<u8>)> {
    let mut child = command.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut stdout = child.stdout.take().expect("it was asked for");
    let (sender, output) = crossbeam_channel::bounded(1);
    thread::Builder::new().spawn(move || {
        let mut bytes = Vec::new();
        sender.send(stdout.read_to_end(&mut bytes).map(|_| bytes))
    })?;
    match output.recv_timeout(timeout) {
        Ok(bytes) => Ok((child.wait()?, bytes?)),
        Err(_) => {
            child.kill()?;
            // A process that waits for a file server may take long to die.
            thread::Builder::new().spawn(move || child.wait())?;
            Err(io::Error::new(io::ErrorKind::TimedOut, format!("it has not answered in {} s", timeout.as_secs())))
        }
    }
}

#[test]
fn a_program_that_hangs_is_given_up() {
    let hung = output_within(Command::new("sleep").arg("1000"), Duration::ZERO);
    assert_eq!(hung.unwrap_err().kind(), io::ErrorKind::TimedOut);
}
