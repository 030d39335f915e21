use super::*;
use ckpt_abi::frame;
use std::os::unix::net::UnixStream;

/// Returns the keys of a caller and of its listener.
pub(crate) fn key_pair() -> (Keys, Keys) {
    let secret = Secret::generate().unwrap();
    let (caller, mut listener) = UnixStream::pair().unwrap();
    std::thread::scope(|scope| {
        let called = scope.spawn(|| call(caller, &secret).unwrap().keys);
        let challenge = Challenge::generate().unwrap();
        listener.write_all(challenge.as_bytes()).unwrap();
        let mut message = [0; MESSAGE_BYTES];
        listener.read_exact(&mut message).unwrap();
        assert!(Challenge::generate().unwrap().admit(&secret, &message).is_err(), "a recorded call was admitted");
        assert!(challenge.admit(&Secret::generate().unwrap(), &message).is_err());
        let (reply, keys) = challenge.admit(&secret, &message).unwrap();
        listener.write_all(&reply).unwrap();
        (called.join().unwrap(), keys)
    })
}

#[test]
fn frames_of_any_size_arrive_however_the_records_are_cut() {
    for seed in 0..20 {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut caller, mut listener) = key_pair();
        let sizes = [0, 1, 65_510 + seed as usize, random.usize(..200_000), 3];
        let sent = sizes.map(|size| "plain".chars().cycle().take(size).collect::<String>());
        let wire: Vec<u8> =
            sent.iter().flat_map(|text| caller.encryptor.encrypt(&frame::encode(text).unwrap())).collect();
        assert!(!wire.windows(5).any(|bytes| bytes == b"plain"));

        let mut received: Vec<String> = Vec::new();
        let mut rest = wire.as_slice();
        while !rest.is_empty() {
            let longest = 1 << random.u32(..18);
            let piece = rest.split_off(..random.usize(1..=longest).min(rest.len())).unwrap();
            listener.decryptor.receive(piece).unwrap();
            received.extend(std::iter::from_fn(|| listener.decryptor.take_frame::<String>().unwrap()));
        }
        assert!(received == sent, "seed {seed}");
    }
}

#[test]
fn no_change_repeat_or_cut_goes_unnoticed() {
    let outcome = |tamper: &dyn Fn(Vec<u8>, Vec<u8>) -> Vec<u8>| {
        let (mut caller, mut listener) = key_pair();
        let wire = tamper(caller.encryptor.encrypt(b"one"), caller.encryptor.encrypt(b"two"));
        io::read_to_string(listener.decryptor.reader(wire.as_slice())).ok()
    };
    assert_eq!(outcome(&|one, two| [one, two].concat()).unwrap(), "onetwo");
    assert_eq!(outcome(&|one, two| [two, one].concat()), None);
    assert_eq!(outcome(&|one, _| one.repeat(2)), None);
    assert_eq!(outcome(&|_, two| two), None);
    assert_eq!(outcome(&|one, _| one[..10].to_vec()), None);
    for index in 0..21 {
        let flip = |mut one: Vec<u8>, two| {
            one[index] ^= 1;
            [one, two].concat()
        };
        assert_eq!(outcome(&flip), None, "byte {index}");
    }
}
