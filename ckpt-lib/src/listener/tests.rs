//! Each test opens a port of its own and calls it over loopback.

use super::*;
use crate::secure::call;
use crossbeam_channel::Receiver;

/// Only a test that fails waits for this long.
const DEADLINE: Duration = Duration::from_secs(60);
const NEVER: Duration = Duration::from_secs(3600);
const LIMITS: Limits = Limits { handshakes: 4, grace: NEVER, timeout: NEVER };
const CHALLENGE_BYTES: usize = 32;

struct TestPort {
    listener: Listener,
    secret: Secret,
    admitted: Receiver<SecureStream<TcpStream>>,
}

impl TestPort {
    fn open(limits: Limits) -> Self {
        let secret = Secret::generate().unwrap();
        let (sender, admitted) = crossbeam_channel::unbounded();
        let listener = Listener::open(0, secret.clone(), limits, move |stream| sender.send(stream).unwrap()).unwrap();
        Self { listener, secret, admitted }
    }

    fn connect(&self) -> TcpStream {
        let stream = TcpStream::connect((Ipv4Addr::LOCALHOST, self.listener.port())).unwrap();
        stream.set_read_timeout(Some(DEADLINE)).unwrap();
        stream
    }

    /// Returns a caller whose handshake has begun, and who says nothing.
    fn silent_caller(&self) -> TcpStream {
        let mut stream = self.connect();
        stream.read_exact(&mut [0; CHALLENGE_BYTES]).unwrap();
        stream
    }

    /// Proves the secret on `caller`, and checks that it is the next to be admitted, with its first bytes intact.
    fn assert_admits(&self, caller: TcpStream) {
        let mut caller = call(caller, &self.secret).unwrap();
        caller.write_all(b"hello").unwrap();
        let mut stream = self.admitted.recv_timeout(DEADLINE).unwrap();
        assert!(!SockRef::from(&stream.socket).nonblocking().unwrap());
        let mut greeting = [0; 5];
        stream.read_exact(&mut greeting).unwrap();
        assert_eq!(&greeting, b"hello");
    }
}

#[track_caller]
fn assert_closed(mut stream: &TcpStream) {
    match stream.read(&mut [0]) {
        Ok(count) => assert_eq!(count, 0, "a stranger was sent more than the challenge"),
        Err(error) => assert_eq!(error.kind(), ErrorKind::ConnectionReset),
    }
}

#[test]
fn a_wrong_secret_or_garbage_gets_only_the_challenge() {
    let port = TestPort::open(LIMITS);
    assert!(call(port.connect(), &Secret::generate().unwrap()).is_err());
    for garbage in [&[0xff; 4096][..], &[0; MESSAGE_BYTES], b"GET / HTTP/1.0\r\n\r\n", b""] {
        let mut stranger = port.silent_caller();
        // The listener may hang up at any point.
        let _ = stranger.write_all(garbage).and_then(|()| stranger.shutdown(Shutdown::Write));
        assert_closed(&stranger);
    }
    port.assert_admits(port.connect());
}

#[test]
fn silent_callers_make_way_oldest_first() {
    let port = TestPort::open(Limits { grace: Duration::ZERO, ..LIMITS });
    let strangers: Vec<_> = (0..5 * LIMITS.handshakes).map(|_| port.silent_caller()).collect();
    port.assert_admits(port.connect());
    strangers[..=4 * LIMITS.handshakes].iter().for_each(assert_closed);
}

#[test]
fn a_flood_in_the_accept_queue_only_delays_a_caller() {
    let port = TestPort::open(Limits { grace: Duration::from_millis(10), ..LIMITS });
    let _strangers: Vec<_> = (0..10 * LIMITS.handshakes).map(|_| port.connect()).collect();
    port.assert_admits(port.connect());
}

#[test]
fn within_the_grace_period_a_new_caller_waits_its_turn() {
    let port = TestPort::open(LIMITS);
    let callers: Vec<_> = (0..3 * LIMITS.handshakes).map(|_| port.connect()).collect();
    callers.into_iter().for_each(|caller| port.assert_admits(caller));
}

#[test]
fn a_handshake_that_stalls_times_out() {
    let port = TestPort::open(Limits { timeout: Duration::from_millis(50), ..LIMITS });
    let mut stranger = port.silent_caller();
    let _ = stranger.write_all(&[0; MESSAGE_BYTES - 1]);
    assert_closed(&stranger);
}

#[test]
fn a_response_may_arrive_in_pieces() {
    struct ByteByByte(TcpStream);
    impl Read for ByteByByte {
        fn read(&mut self, bytes: &mut [u8]) -> io::Result<usize> {
            self.0.read(bytes)
        }
    }
    impl Write for ByteByByte {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            thread::yield_now();
            self.0.write(&bytes[..1])
        }
        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }
    let port = TestPort::open(LIMITS);
    let caller = port.connect();
    caller.set_nodelay(true).unwrap();
    call(ByteByByte(caller), &port.secret).unwrap();
    port.admitted.recv_timeout(DEADLINE).unwrap();
}

#[test]
fn dropping_the_listener_ends_its_handshakes_and_its_thread() {
    let port = TestPort::open(LIMITS);
    let stranger = port.silent_caller();
    drop(port.listener);
    assert_closed(&stranger);
    assert!(port.admitted.recv_timeout(DEADLINE).is_err_and(|error| error.is_disconnected()));
}
