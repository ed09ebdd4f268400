//! Whole mails.

use std::io::Write;

use base64::Engine;

use crate::{END, HOST, answer, check, check_note, questions, read};

const HEADER: &str = "Received: from mx.example.com ([203.0.113.25])\n by mx.example.net; Sun, 13 Dec 2026 08:00:01 +0000\n\
    From: Desk <desk@example.com>\nDate: Sun, 13 Dec 2026 08:00:00 +0000\nMessage-ID: <1@example.com>\n\
    Subject: =?utf-8?q?Abuse_=0D=0A_from?= 192.0.2.11 [Ticket #4711]\n";
const LOG: &str = "Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2";

pub(crate) fn multipart(boundary: &str, kind: &str, parts: &[&str]) -> String {
    let parts = String::from_iter(parts.iter().map(|part| format!("--{boundary}\n{part}\n")));
    format!("{HEADER}Content-Type: multipart/{kind}; boundary={boundary}\n\n{parts}--{boundary}--\n")
}

pub(crate) fn attachment(name: &str, bytes: &[u8]) -> String {
    let body = base64::engine::general_purpose::STANDARD.encode(bytes);
    format!(
        "Content-Type: application/octet-stream; name={name}\nContent-Transfer-Encoding: base64\n\n{body}"
    )
}

pub(crate) fn gzip(bytes: &[u8]) -> Vec<u8> {
    let mut packed = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
    packed.write_all(bytes).and_then(|()| packed.finish()).unwrap()
}

fn zip(name: &str, text: &str) -> Vec<u8> {
    let mut bytes = Vec::new();
    let mut archive = rawzip::ZipArchiveWriter::new(&mut bytes);
    let (mut entry, config) =
        archive.new_file(name).compression_method(rawzip::CompressionMethod::DEFLATE).start().unwrap();
    let mut writer = config.wrap(flate2::write::DeflateEncoder::new(&mut entry, flate2::Compression::fast()));
    writer.write_all(text.as_bytes()).unwrap();
    let (encoder, descriptor) = writer.finish().unwrap();
    encoder.finish().unwrap();
    entry.finish(descriptor).unwrap();
    archive.finish().unwrap();
    bytes
}

fn places(mail: &str) -> Vec<(usize, Option<String>)> {
    questions(mail, &[]).unwrap().lines.into_iter().map(|entry| (entry.line, entry.place)).collect()
}

#[test]
fn a_mails_own_date_is_not_the_events() {
    check(&[
        (&format!("{HEADER}\nWe saw abuse from 192.0.2.11.\n\n{LOG}\n"), END),
        (
            &format!("From desk@example.com Sun Dec 13 08:00:00 2026\n{HEADER}\n{LOG}\n")
                .replace('\n', "\r\n"),
            END,
        ),
        (&format!("{HEADER}\nWe saw abuse from 192.0.2.11.\n"), "!no time of the event"),
        (&format!("{HEADER}\n192.0.2.11\n"), "!no time of the event"),
        (&format!("{HEADER}\nIt happened at 2026-12-12 11:06:49.\n"), HOST),
        (
            &format!("See below.\n\n---- Forwarded message ----\n{HEADER}\nWe saw abuse from 192.0.2.11.\n"),
            "!no time of the event",
        ),
        (
            "See below.\n\nFrom: Desk\nSent: Sunday, December 13, 2026 8:00 AM\nSubject: abuse\n\nWe saw abuse from 192.0.2.11.",
            "!no time of the event",
        ),
    ]);
}

#[test]
fn whois_output_beside_the_log_is_passed_over() {
    let whois = "inetnum:        192.0.2.0 - 192.0.2.255\naddress:        1 Main Street\ncreated:        2010-01-01T10:00:00Z\n\
        last-modified:  2020-01-01T10:00:00Z\nsource:         RIPE\nroute:          192.0.2.0/24\nRegDate:        2009-01-01";
    let body = format!(
        "Hi,\n\nThe IP 192.0.2.11 has just been banned after\n3 attempts against sshd.\n\n{whois}\n\nLines with 192.0.2.11 (max 1000)\n{LOG}\n"
    );
    check(&[(&format!("{HEADER}\n{body}"), END), (&body, END)]);
}

#[test]
fn every_encoding_gives_the_line_as_the_user_sees_it() {
    let (start, end) = LOG.split_at(62);
    let text = |header: &str, body: &str| format!("{HEADER}{header}\n\nHello=\n!\n{body}\n");
    for (mail, line, place) in [
        (text("MIME-Version: 1.0", LOG), 11, None),
        (
            text("Content-Transfer-Encoding: quoted-printable", &format!("{}=\n{}", &LOG[..66], &LOG[66..])),
            11,
            None,
        ),
        (text("Content-Type: text/plain; format=flowed", &format!("{start}\n{end}")), 11, None),
        (
            text(
                "Content-Type: text/html",
                &format!("<style>p {{}}</style><div>{}</div>", LOG.replace(' ', "&nbsp;")),
            ),
            9,
            Some("line 2 of the decoded text"),
        ),
        (
            multipart("b", "mixed", &["\nSee the log.", &attachment("a.log", format!("\n{LOG}").as_bytes())]),
            16,
            Some("a.log, line 2"),
        ),
        (
            multipart("b", "mixed", &[&attachment("a.log.gz", &gzip(LOG.as_bytes()))]),
            13,
            Some("a.log.gz, line 1"),
        ),
        (
            multipart(
                "b",
                "mixed",
                &[&attachment("a.zip", &zip("a.csv", "time,ip,port\n2026-12-12 11:06:49,192.0.2.11,40112"))],
            ),
            13,
            Some("a.csv, line 2"),
        ),
    ] {
        check(&[(&mail, END)]);
        assert_eq!(places(&mail), [(line, place.map(String::from))], "{mail}");
    }
    assert_eq!(answer(gzip(LOG.as_bytes()), &[]), END);
}

#[test]
fn what_is_told_twice_is_one_question() {
    let prose = "\nWe had an attack from 192.0.2.11 on Sat, 12 Dec 2026 12:06:49 +0100.";
    let report = "\nReported-From: desk@example.com\nCategory: abuse\nDate: Sat, 12 Dec 2026 12:06:49 +0100\nSource: 192.0.2.11\nPort: 22";
    let (log, both) = (format!("\n{LOG}"), "192.0.2.11:40112 to 0.0.0.0:22 at 11:06:49");
    let local_log = log.replace("11:06", "12:06");
    check(&[
        (&multipart("b", "mixed", &[prose, report, &log]), both),
        (&multipart("b", "mixed", &[report, &local_log]), both),
        (&multipart("b", "mixed", &[&log, &local_log]), "!told twice with no zone"),
        (&multipart("b", "alternative", &[&log, &format!("Content-Type: text/html\n{log}")]), END),
        (
            &multipart("b", "mixed", &[&log, &log.replace("40112", "40113")]),
            &format!("{END}; 192.0.2.11:40113 at 11:06:49"),
        ),
    ]);
}

#[test]
fn the_spam_in_a_report_gives_at_most_the_time_of_its_delivery() {
    let spam = "Content-Type: message/rfc822\n\nReceived: from a (a [192.0.2.11])\n by mx; Sat, 12 Dec 2026 11:06:49 +0000\n\
        Received: from b ([192.0.2.11]) by a; Tue, 1 Dec 2026 00:00:00 +0000\nFrom: spam@example.org\n\n\
        Dec 1 00:00:00 gate sshd[3]: Failed password for root from 192.0.2.12 port 1 ssh2";
    let report = "Content-Type: message/feedback-report\n\nFeedback-Type: abuse\nSource-IP: 192.0.2.11";
    let dated = format!("{report}\nSource-Port: 40112\nArrival-Date: Sat, 12 Dec 2026 11:06:49 +0000");
    check(&[
        (&multipart("b", "report", &[&dated, spam]), END),
        (&multipart("b", "report", &[report, spam]), HOST),
        (&multipart("b", "mixed", &["\nWe got this spam from 192.0.2.11.", spam]), HOST),
    ]);
}

#[test]
fn a_forwarded_mail_is_the_complaint() {
    let inner = format!("Content-Type: message/rfc822\n\n{}\n{LOG}", HEADER.replace("<1@", "<2@"));
    let forwarded = multipart("b", "mixed", &["\nPlease look into this.", &inner]);
    check(&[(&forwarded, END)]);
    assert_eq!(places(&forwarded), [(22, None)]);
    let complaint = read(forwarded).unwrap();
    assert_eq!(complaint.reference.as_deref(), Some("4711"));
}

#[test]
fn an_attachment_that_is_not_text_is_named() {
    let mail = multipart("b", "mixed", &[&format!("\n{LOG}"), &attachment("more.pdf", b"%PDF-1.7")]);
    assert!(questions(mail, &[]).unwrap().notes[0].contains("more.pdf is not text"));
}

#[test]
fn the_reference_is_never_a_colleagues() {
    let (note, inner) = ("Customer ref: c-4711 again?", "From: desk@example.com\nSubject: abuse");
    for (body, expected) in [
        (format!("{note}\n\n--- Forwarded message ---\n{inner}\n\nTicket 48213\n\n{LOG}"), Some("48213")),
        (format!("{note}\n\n{inner}\n\n{LOG}"), None),
        (format!("On Sunday desk@example.com wrote:\n> Ticket 48213\n> {LOG}\n\n{note}"), Some("48213")),
        (format!("{note}\n\nTicket 48213\n\n{LOG}"), None),
    ] {
        let mail = format!("From: ops@example.net\nSubject: Fwd: case 9001\n\n{body}");
        assert_eq!(read(&mail).unwrap().reference.as_deref(), expected, "{mail}");
    }
}

#[test]
fn another_event_in_the_prose_is_asked_about_or_named() {
    let mail = |port: &str| {
        format!("{HEADER}\nYour IP 192.0.2.11{port} attacked us on 2026-12-12 09:00:00 UTC.\n\n{LOG}")
    };
    check(&[(&mail(" port 40113"), &format!("192.0.2.11:40113 at 09:00:00; {END}")), (&mail(""), END)]);
    check_note(&mail(""), "a sentence gives 192.0.2.11 another time");
}
