use super::{from_switch::Malformed, *};
use bytes::BufMut;
use proptest::{collection::vec, prelude::*, test_runner::RngSeed};

fn message(kind: u8, body: &[u8]) -> Vec<u8> {
    let length = (HEADER_BYTES + body.len()) as u16;
    [&[VERSION, kind][..], &length.to_be_bytes(), &[0, 0, 0, 7], body].concat()
}

/// Writes a packet-in whose match has another field, of `other_bytes`, ahead of the port.
fn packet_in(table: u8, port: PortNumber, other_bytes: u8, frame: &[u8]) -> Vec<u8> {
    let mut body = vec![0xff, 0xff, 0xff, 0xff, 0, 0, 1, table, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 16 + other_bytes];
    body.put_slice(&[0, 1, 0, other_bytes]);
    body.put_bytes(0xaa, other_bytes.into());
    body.put_slice(&[0x80, 0, 0, 4]);
    body.put_u32(port);
    body.resize(body.len().next_multiple_of(8) + 2, 0);
    body.put_slice(frame);
    message(kind::PACKET_IN, &body)
}

fn port_list(ports: &[PortDescription]) -> Vec<u8> {
    let mut body = vec![0, 13, 0, 0, 0, 0, 0, 0];
    for port in ports {
        let mut bytes = [0; 64];
        bytes[..4].copy_from_slice(&port.number.to_be_bytes());
        bytes[16..][..port.name.len()].copy_from_slice(port.name.as_bytes());
        bytes[39] = if port.is_up { 4 } else { 1 };
        body.put_slice(&bytes);
    }
    message(kind::MULTIPART_REPLY, &body)
}

fn ports() -> impl Strategy<Value = Vec<PortDescription>> {
    let port = (any::<u32>(), 0..=16usize, any::<bool>());
    vec(port.prop_map(|(number, length, is_up)| PortDescription { number, name: "p".repeat(length), is_up }), 0..5)
}

#[test]
fn a_hello_offers_our_version_by_its_bitmap_or_else_by_its_header() {
    let offers = |bytes: &[u8]| FromSwitch::decode(bytes) == Ok(FromSwitch::Hello { speaks_our_version: true });
    assert!(offers(&[6, 0, 0, 8, 0, 0, 0, 0]));
    assert!(!offers(&[1, 0, 0, 8, 0, 0, 0, 0]));
    assert!(offers(&[6, 0, 0, 16, 0, 0, 0, 0, 0, 1, 0, 8, 0, 0, 0, 0x52]));
    assert!(!offers(&[6, 0, 0, 16, 0, 0, 0, 0, 0, 1, 0, 8, 0, 0, 0, 0x42]));
}

#[test]
fn lengths_that_would_never_advance_are_malformed() {
    assert_eq!(message_length(&[4, 0, 0, 7, 0, 0, 0, 0]), Err(Malformed::TooShort));
    assert_eq!(FromSwitch::decode(&message(kind::HELLO, &[0, 9, 0, 0])), Err(Malformed::TooShort));
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), cases: 2000, ..ProptestConfig::default() })]

    #[test]
    fn a_packet_in_is_read_as_written(table: u8, port: u32, other in 0..40u8, frame in vec(any::<u8>(), 0..80)) {
        let bytes = packet_in(table, port, other, &frame);
        prop_assert_eq!(FromSwitch::decode(&bytes), Ok(FromSwitch::PacketIn { table, port, frame }));
    }

    #[test]
    fn a_packet_in_that_is_cut_ahead_of_its_frame_is_malformed(other in 0..40u8, cut: prop::sample::Index) {
        let bytes = packet_in(0, 1, other, &[]);
        prop_assert_eq!(FromSwitch::decode(&bytes[..cut.index(bytes.len())]), Err(Malformed::TooShort));
    }

    #[test]
    fn ports_are_read_as_written(ports in ports()) {
        prop_assert_eq!(FromSwitch::decode(&port_list(&ports)), Ok(FromSwitch::Ports(ports)));
    }

    #[test]
    fn a_damaged_message_never_gives_more_than_it_holds(
        ports in ports(),
        other in 0..40u8,
        noise in vec(any::<u8>(), 0..200),
        kind in 0..30u8,
        damage in vec(any::<(prop::sample::Index, u8)>(), 0..4),
    ) {
        for mut bytes in [port_list(&ports), packet_in(0, 1, other, &noise), message(kind, &noise)] {
            for (position, byte) in &damage {
                *position.get_mut(&mut bytes) = *byte;
            }
            match FromSwitch::decode(&bytes) {
                Ok(FromSwitch::PacketIn { frame, .. }) => prop_assert!(bytes.ends_with(&frame)),
                Ok(FromSwitch::Ports(ports)) => prop_assert!(ports.len() <= bytes.len().div_ceil(64)),
                _ => {}
            }
        }
    }

    #[test]
    fn a_message_is_sent_with_its_true_length_or_not_at_all(length in 65_480..65_540usize, port: u32) {
        let mut bytes = Vec::new();
        ToSwitch::PacketOut { ports: vec![port], frame: vec![0; length] }.encode(&mut bytes);
        match bytes.first_chunk() {
            Some(header) => prop_assert_eq!(message_length(header), Ok(bytes.len())),
            None => prop_assert!(length + 40 > 65_535),
        }
    }
}
