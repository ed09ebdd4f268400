//! For `make fuzz`: complaints and lists of questions.

use std::io::Write;

use podwire_model::Timestamp;

use crate::complaint::{Complaint, Ours};
use crate::questions::Asked;
use crate::time::{Clock, Zone};

/// Returns whether it had a question. Whichever addresses are ours, each question has an end and a place.
pub fn complaint(bytes: &[u8]) -> bool {
    let zone = "UTC".parse().unwrap_or_else(|_| Zone::local());
    let clock = Clock { now: Timestamp::from_millis(1_800_000_000_000), zone, date_order: None };
    let Ok(complaint) = Complaint::read(bytes, &clock, &Asked::default()) else { return false };
    let is_one_line = |text: &String| !text.contains(char::is_control);
    assert!(complaint.reference.iter().all(is_one_line));
    let addresses = complaint.addresses();
    let mut has_question = false;
    for count in [0, 1, addresses.len()] {
        let ours = Ours::from_iter(addresses.iter().take(count).map(|(ip, _)| *ip));
        for entry in complaint.questions(&ours).iter().flat_map(|questions| &questions.lines) {
            assert!((1..=bytes.len()).contains(&entry.line) && entry.place.iter().all(is_one_line));
            let Ok(asked) = &entry.asked else { continue };
            assert!(asked.address.or(asked.peer).is_some());
            has_question = true;
        }
    }
    has_question
}

pub fn complaint_examples() -> Vec<Vec<u8>> {
    const LOG: &str =
        "Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2\n";
    let mut gzip = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    let packed = gzip.write_all(LOG.as_bytes()).and_then(|()| gzip.finish());
    let texts = [
        LOG,
        "192.0.2.11:40112 198.51.100.7:22 tcp 2026-12-12 11:06:49\npeer 198.51.100.7 yesterday 14:00\n",
        "time,src_ip,src_port,dst_ip,dst_port\n2026-12-12 11:06:49,192.0.2.11,40112,198.51.100.7,22\n",
        "2001:db8::11 - - [12/Dec/2026:12:06:49 +0100] \"GET /?u=http://203.0.113.5/ HTTP/1.1\" 401 17\n",
        "Dec 12 11:06:49 fw kernel: SRC=192.0.2.11 DST=198.51.100.7 PROTO=TCP SPT=40112 DPT=22\n",
        "> Sat Dec 12 11:06:49 2026 TCP 192.0.2.11 40112 => 198.51.100.7 22\n",
        "Your host 192.0.2.11 called our server 198.51.100.7 on port 22\nbetween 2026-12-12 03:00 and 03:10 (Pacific Time).",
        "Ticket 88123\nAll times are UTC.\nSource IP: 192.0.2.11\nSource port: 40112\nTime: 2026-12-12 11:06:49\n",
        r#"{"Report": {"Date": "2026-12-12T11:06:49Z", "SourceIp": "192.0.2.11", "SourcePort": 40112}}"#,
        r#"[{"ts": 1797073609.5, "source": {"ip": "192.0.2.11"}}, {"log": "from 192.0.2.11", "time": 1797073609}]"#,
        "<?xml version=\"1.0\"?>\n<Infringement><Source a=\"&amp;\"><TimeStamp>2026-12-12T11:06:49Z</TimeStamp>\
         <IP_Address>192.0.2.11</IP_Address></Source></Infringement>",
        "From: desk@example.com\nSubject: =?utf-8?q?abuse?=\nContent-Type: multipart/mixed; boundary=b\n\n--b\n\
         Content-Type: text/html\nContent-Transfer-Encoding: quoted-printable\n\n<p>spam from=20=\n192.0.2.11</p>\n--b\n\
         Content-Type: message/rfc822\n\nReceived: from a ([192.0.2.11])\n by b; Sat, 12 Dec 2026 11:06:49 +0000\n\
         Content-Type: text/plain; format=flowed\n\nbuy \nnow\n--b--\n",
    ];
    texts.map(Vec::from).into_iter().chain(packed).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_examples_are_read() {
        for example in complaint_examples() {
            assert!(complaint(&example), "{}", String::from_utf8_lossy(&example));
        }
    }

    #[test]
    fn no_damage_to_them_causes_a_panic() {
        let (mut random, examples) = (fastrand::Rng::with_seed(21), complaint_examples());
        let rounds = if std::env::var_os("PODWIRE_FULL").is_some() { 10_000 } else { 600 };
        let signs = ["é", "→", "\n", "\"", ":", ".", " ", "/", "[", "<", "=", "-", "0", "::", "\u{ff11}"];
        let mut read = 0;
        for _ in 0..rounds {
            let mut bytes = random.choice(&examples).unwrap().clone();
            for _ in 0..random.usize(1..5) {
                let (at, other) = (random.usize(..=bytes.len()), random.choice(&examples).unwrap());
                let from = random.usize(..other.len());
                let new = match random.u8(..3) {
                    0 => &other[from..other.len().min(from + random.usize(..60))],
                    1 => random.choice(signs).unwrap().as_bytes(),
                    _ => &[],
                };
                bytes.splice(at..bytes.len().min(at + random.usize(..4)), new.iter().copied());
            }
            read += usize::from(complaint(&bytes));
        }
        assert!(read > rounds / 4, "{read}");
    }
}
