//! JSON and XML.

use crate::{BOTH, END, HOST, check, questions};

const FINDING: &str = r#"{"updatedAt": "2026-12-14T08:00:00Z",
  "resource": {"networkInterfaces": [{"publicIp": "203.0.113.9"}]},
  "service": {"eventFirstSeen": "2026-12-12T11:06:49Z", "eventLastSeen": "2026-12-12T11:07:48Z",
    "action": {"networkConnectionAction": {"protocol": "TCP",
      "localIpDetails": {"ipAddressV4": "192.0.2.11"}, "localPortDetails": {"port": 40112},
      "remoteIpDetails": {"ipAddressV4": "198.51.100.7"}, "remotePortDetails": {"port": 22}}}}}"#;
const ACNS: &str = "<Infringement xmlns=\"http://www.acns.net/ACNS\">\n <Case><ID>4711</ID></Case>\n <Source>\n  \
    <TimeStamp>2026-12-12T11:06:49Z</TimeStamp>\n  <IP_Address>192.0.2.11</IP_Address>\n  <Port>40112</Port>\n \
    </Source>\n <Content><Item><TimeStamp>2026-12-01T00:00:00Z</TimeStamp><Title>A &amp; B</Title></Item></Content>\n\
    </Infringement>";

#[test]
fn formats_that_we_know() {
    let range = format!("{BOTH} for 60s");
    check(&[
        (FINDING, &range),
        (
            &format!(
                "{{\"Findings\": [{}]}}",
                FINDING.replace("\"service", "\"Service").replace("\"local", "\"Local")
            ),
            &range,
        ),
        (ACNS, END),
        (&format!("```json\n{FINDING}\n```"), &range),
        (&format!("We write about a film.\n\n<?xml version=\"1.0\"?>\n{ACNS}\n\nRegards"), END),
        (
            r#"{"Version": "3", "Report": {"Date": "2026-12-12T11:06:49Z", "FirstSeen": "2026-01-01T00:00:00Z",
            "SourceIp": "192.0.2.11", "SourcePort": 40112, "DestinationIp": "198.51.100.7", "DestinationPort": 22}}"#,
            BOTH,
        ),
        (
            r#"{"timestamp": "2026-12-12T11:06:49Z", "source_identifier": "192.0.2.11", "destination_port": 22}"#,
            "192.0.2.11 to 0.0.0.0:22 at 11:06:49",
        ),
        (r#"{"timestamp": "2026-12-12T11:06:49Z", "source_identifier": "example.com"}"#, "!no question"),
        (&FINDING[..300], "!not whole JSON"),
    ]);
    let entry = &questions(ACNS, &[]).unwrap().lines[0];
    assert_eq!((entry.line, entry.place.as_deref()), (5, Some("Infringement.Source.IP_Address")));
    assert_eq!(questions(FINDING, &[]).unwrap().lines[0].line, 5);
}

#[test]
fn other_json_is_read_by_its_keys() {
    check(&[
        (
            r#"{"timestamp": "2026-12-12T12:06:49.1+0100", "src_ip": "192.0.2.11", "src_port": 40112, "dest_ip": "198.51.100.7", "dest_port": 22, "flow": {"start": "2026-12-12T11:06:49Z"}}"#,
            BOTH,
        ),
        (
            r#"{"ts": 1797073609.1, "id.orig_h": "192.0.2.11", "id.orig_p": 40112, "id.resp_h": "198.51.100.7", "id.resp_p": 22}"#,
            BOTH,
        ),
        (
            r#"{"@timestamp": "2026-12-12T11:06:49Z", "source": {"ip": "192.0.2.11", "port": 40112}, "destination": {"ip": "198.51.100.7", "port": 22}}"#,
            BOTH,
        ),
        (
            r#"{"ts": 1797073609, "request": {"remote_ip": "192.0.2.11", "remote_port": "40112", "headers": {"X-Real-Ip": "203.0.113.5"}}}"#,
            END,
        ),
        (
            r#"{"time": "2026-12-12T11:06:49Z", "log": "Failed password for root from 192.0.2.11 port 40112 ssh2\n"}"#,
            END,
        ),
        (
            r#"[{"ip": "192.0.2.11", "time": 1797073609000}, {"ip": "192.0.2.11", "port": 40112, "time": 1797073609}]"#,
            &format!("{HOST}; {END}"),
        ),
        (r#"{"ip": "192.0.2.11", "created": "2026-12-14T08:00:00Z"}"#, "!no time of the event"),
    ]);
}

#[test]
fn a_broken_line_of_json_costs_only_itself() {
    let line = r#"{"ip": "192.0.2.11", "time": 1797073609}"#;
    let lines = questions(format!("{line}\n{}\n{line}\n", &line[..25]), &[]).unwrap().lines;
    assert_eq!(
        Vec::from_iter(lines.iter().map(|it| (it.line, it.asked.is_ok()))),
        [(1, true), (2, false), (3, true)]
    );
}
