use super::grpc::{self, Decoder, Item};
use super::identifiers::Identifiers;
use super::packet::{DialRequest, Packet};
use super::{hpack, split_address};

fn hex(text: &str) -> Vec<u8> {
    let digits: Vec<_> = text.chars().filter_map(|digit| digit.to_digit(16)).collect();
    digits.chunks(2).map(|pair| (pair[0] * 16 + pair[1]) as u8).collect()
}

#[test]
fn packets_have_the_bytes_that_konnectivity_sends() {
    assert_eq!(Packet::close_response(1, "").into_bytes(), hex("08 03 32 02 10 01"));
    assert_eq!(Packet::dial_succeeded(7, 1).into_bytes(), hex("08 01 1a 04 10 01 18 07"));
    let dial = Packet::DialRequest(DialRequest { protocol: "tcp".into(), address: "a:1".into(), random: 7 });
    assert_eq!(dial.into_bytes(), hex("12 0c 0a 03 746370 12 03 613a31 18 07"));
}

#[test]
fn data_is_read_whatever_its_layout_and_however_it_is_cut() {
    let framed = |body: Vec<u8>| [vec![0, 0, 0, 0, body.len() as u8], body].concat();
    let long: Vec<u8> = (0..70_000).map(|index| index as u8).collect();
    let stream = [
        [grpc::data_head(300, long.len()), long.clone()].concat(),
        // An unknown type; then DATA with its type last; with an unknown field; and with no bytes.
        framed(hex("08 63 9a 06 00")),
        framed(hex("22 06 08 ac 02 1a 01 41 08 04")),
        framed(hex("08 04 22 08 08 ac 02 1a 01 42 78 01")),
        framed(hex("08 04 22 03 08 ac 02")),
        [grpc::data_head(300, 1), b"C".to_vec()].concat(),
        grpc::message(Packet::close_request(300)),
    ]
    .concat();
    for size in [1, 2, 7, 37, 4096, stream.len()] {
        let (mut decoder, mut data, mut packets) = (Decoder::default(), Vec::new(), Vec::new());
        for mut piece in stream.chunks(size) {
            while let Some(item) = decoder.next(&mut piece).unwrap() {
                match item {
                    Item::Data { id: 300, bytes, .. } => data.extend_from_slice(&bytes),
                    other => packets.push(other),
                }
            }
        }
        assert!(data == [&long[..], b"ABC"].concat(), "in pieces of {size}");
        assert_eq!(packets, [Item::Packet(Packet::close_request(300))]);
    }
}

/// Appendix C.4, whose later requests refer to the earlier ones.
#[test]
fn headers_are_read_as_in_the_examples_of_rfc_7541() {
    let mut decoder = hpack::Decoder::new();
    decoder.decode(&hex("8286 8441 8cf1 e3c2 e5f2 3a6b a0ab 90f4 ff")).unwrap();
    let second = decoder.decode(&hex("8286 84be 5886 a8eb 1064 9cbf")).unwrap();
    assert_eq!(second.first("cache-control"), Some("no-cache"));
    let third = decoder.decode(&hex("8287 85bf 4088 25a8 49e9 5ba9 7d7f 8925 a849 e95b b8e8 b4bf")).unwrap();
    let values =
        [":method", ":scheme", ":path", ":authority", "custom-key"].map(|name| third.first(name).unwrap());
    assert_eq!(values, ["GET", "https", "/index.html", "www.example.com", "custom-value"]);
}

#[test]
fn headers_survive_their_encoding_and_noise_causes_no_panic() {
    for length in [0, 126, 127, 128, 255, 20_000] {
        let value = "v".repeat(length);
        let headers = hpack::Decoder::new().decode(&hpack::encode(&[("name", &value)])).unwrap();
        assert_eq!(headers.only("name"), Ok(&*value));
    }
    let mut random = fastrand::Rng::with_seed(0);
    let accepted = (0..20_000).filter(|_| {
        let noise: Vec<_> = (0..random.u8(1..12)).map(|_| random.u8(..)).collect();
        hpack::Decoder::new().decode(&[&[0x41, 0x80 | noise.len() as u8][..], &noise].concat());
        hpack::Decoder::new().decode(&noise).is_some()
    });
    assert!((1..10_000).contains(&accepted.count()));
}

#[test]
fn only_the_first_default_route_counts() {
    let found =
        Identifiers::parse("host=n%31&default-route=yes&default-route=true&uid=7&cidr=x&&ipv6=fd00::1")
            .unwrap();
    assert_eq!((found.hosts, found.is_default_route), (vec!["n1".into(), "fd00::1".into()], false));
    assert_eq!((found.unknown_keys, found.bad_ranges), (vec!["uid".into()], vec!["x".into()]));
}

#[test]
fn an_address_has_a_host_and_a_port() {
    assert_eq!(["n1:80", "[fd00::1]:443"].map(split_address), [Some(("n1", 80)), Some(("fd00::1", 443))]);
    assert_eq!(
        ["n1", ":80", "n1:", "fd00::1:80", "n1:+80", "n1:65536", "[n1:80"].map(split_address),
        [None; 7]
    );
}
