//! Input past each limit in docs/limits.md.

use crate::mails::{attachment, gzip, multipart};
use crate::{END, answer};

const LOG: &str = "Dec 12 11:06:49 gate sshd[311]: Failed password for root from 192.0.2.11 port 40112 ssh2";

#[test]
fn input_past_a_limit_is_refused() {
    let nest = |depth: usize| {
        (0..depth)
            .fold(format!("\n{LOG}"), |inner, level| multipart(&format!("b{level}x"), "mixed", &[&inner]))
    };
    assert_eq!(answer(nest(8), &[]), END);
    let enclosed = "From: a@example.com\nContent-Type: message/rfc822\n\n".repeat(5000);
    let bomb = gzip(&[b' '; 1 << 20]).repeat(33);
    let laughs =
        "<?xml version=\"1.0\"?>\n<!DOCTYPE a [<!ENTITY b \"ha\"><!ENTITY c \"&b;&b;\">]>\n<a>&c;</a>";
    let cases: [(Vec<u8>, &str); 14] = [
        (vec![b' '; 33 << 20], "larger than 32MiB"),
        ("\n".repeat(100_001).into(), "more than 100000 lines"),
        (format!("{LOG}\n{}", "x".repeat(70_000)).into(), "line 2 is longer than 64KiB"),
        (nest(20).into(), "nested more than 16 deep"),
        (nest(200).into(), "more than 32 MIME containers"),
        (enclosed.into(), "nested more than 16 deep"),
        (multipart("b", "mixed", &["\nx"; 300]).into(), "more than 256 parts"),
        (multipart("b", "mixed", &[&attachment("a.gz", &bomb)]).into(), "unpacks to more than 32MiB"),
        ((0..20).fold(LOG.into(), |inner: Vec<u8>, _| gzip(&inner)), "nested more than 16 deep"),
        (laughs.into(), "declares entities"),
        ("<aa>".repeat(10_000).into(), "more than 32 levels"),
        ("{\"a\":".repeat(10_000).into(), "more than 32 levels"),
        (format!("{{\"a\":[{}0]}}", "0,".repeat(1_000_000)).into(), "more than 1000000 values"),
        (format!("From a Sun Dec 13 08:00:00 2026\n{}\n", nest(1)).repeat(2).into(), "several mails"),
    ];
    for (input, words) in cases {
        let got = answer(input, &[]);
        assert!(got.starts_with("refused: ") && got.contains(words), "{words}: {got}");
    }
}
