//! `podwire whois` about the past.

use serde_json::json;

use crate::agent::{Agent, Script, a_reused_port, record, run};

#[test]
fn the_time_chooses_between_owners_of_one_port() {
    let agent = Agent::with(a_reused_port());
    for (flags, code, owner) in [
        ("--at 2026-01-06T09:15:00Z", 0, json!("cart-7d9f8b6c5-x2k4p")),
        ("--at 2026-01-06T09:20:35Z", 0, json!("build-41")),
        ("--at 2026-01-06T09:20:36Z", 1, json!(null)),
        ("--at 2026-01-06T09:19:00Z --within 5m", 3, json!("build-41")),
        ("--at 2026-01-06T04:20:00 --tz -05:00", 0, json!("build-41")),
    ] {
        let ran = agent.run(&format!("whois 192.0.2.11 port 37250 -o json {flags}"));
        assert_eq!((ran.code, &ran.json()[0]["matches"][0]["owner"]["name"]), (code, &owner), "{flags}");
    }
}

#[test]
fn every_format_says_which_zone_was_assumed_even_with_no_zoneinfo_files() {
    let agent = Agent::with(a_reused_port());
    let ask = |flags: &str| {
        let mut command = agent.command(&format!("whois 192.0.2.11:37250 --at {flags}"));
        run(command.env("TZ", "Asia/Tokyo").env("TZDIR", agent.folder.path()))
    };
    let json = ask("2026-01-06T18:15:00 -o json").json().remove(0);
    assert_eq!((&json["at"], &json["tz"]), (&json!("2026-01-06T09:15:00.000Z"), &json!("Asia/Tokyo")));
    assert_eq!(ask("2026-01-06T18:15:00Z -o json").json()[0].get("tz"), None);
    let csv = ask("2026-01-06T10:15:00 --tz europe/berlin -o csv").out;
    assert!(csv.contains("\nexact,,2026-01-06T09:15:00.000Z,Europe/Berlin,"), "{csv}");
    assert!(ask("2026-01-06T18:15:00").out.contains("read in this machine's zone, Asia/Tokyo"));
}

#[test]
fn candidates_are_ranked_with_the_window_the_gaps_and_what_would_narrow_them() {
    let agent = Agent::start(Script { records: a_reused_port(), has_gap: true, ..Script::default() });
    let out = agent.run("whois 192.0.2.11 --at 2026-01-06T09:19:00Z --within 20m").out;
    let places = [
        "ambiguous: ",
        "1. pod ci/build-41",
        "began 59s after that time",
        "2. pod shop/cart",
        "ended 2m50s before that time",
        "searched    2026-01-06 08:59:00 to 09:39:01 UTC",
        "agent stopped",
        "narrow by   a smaller --within",
    ]
    .map(|words| out.find(words).unwrap_or_else(|| panic!("{words}:\n{out}")));
    assert!(places.is_sorted(), "{out}");
}

#[test]
fn a_flood_is_summed_up() {
    let agent = Agent::with(vec![record(json!({})); 25]);
    let out = agent.run("whois 192.0.2.11").out;
    assert!(out.contains("25 connections, 45KiB sent") && out.contains("15 more"), "{out}");
}

#[test]
fn what_could_mislead_is_pointed_out() {
    let agent = Agent::with(a_reused_port());
    assert!(agent.run("whois 192.0.2.11:1").out.contains("add --at TIME"));
    assert!(
        agent.run("whois --peer 198.51.100.7 --at 2026-01-06T09:15:00Z").out.contains("by the peer alone")
    );
    assert!(
        agent
            .run("whois 192.0.2.11 --at 2999-01-06T09:15:00")
            .err
            .contains("in the future; it was read in UTC")
    );
}

#[test]
fn a_public_address_is_mapped_by_the_client() {
    let ran = Agent::with(a_reused_port())
        .run("whois 203.0.113.9:37250 --at 1767690900 --public-address 203.0.113.9=192.0.2.11 -o json");
    let pair = json!({"outside": "203.0.113.9", "inside": "192.0.2.11"});
    assert_eq!((ran.code, &ran.json()[0]["public_address"]), (0, &pair));
}

#[test]
fn a_token_names_its_owner() {
    let agent = Agent::with(a_reused_port());
    assert!(agent.run("whois --token k3x9q0b7ma").out.starts_with("exact: pod shop/cart"));
    assert_eq!(agent.run("whois --token other").code, 1);
}

#[test]
fn flows_reads_and_shows_times_in_the_zone_given() {
    let ran = Agent::with(a_reused_port()).run("flows --since 2026-01-06T18:01 --tz Asia/Tokyo");
    assert!(
        ran.err.contains("window 2026-01-06 18:00:00") && ran.out.contains("2026-01-06T18:14:03"),
        "{ran:?}"
    );
}

#[test]
fn a_minute_is_searched_whole_with_its_margin_and_no_warning() {
    let ran = Agent::with(vec![]).run("whois 192.0.2.11 --at 2026-01-06T14:02");
    assert!(
        ran.out.contains("searched    2026-01-06 14:01:30 to 14:03:30 UTC") && ran.err.is_empty(),
        "{ran:?}"
    );
}

#[test]
fn the_table_names_every_owner_and_marks_the_candidates() {
    let of = |nth: u32| {
        let owner =
            json!({"kind": "pod", "namespace": "shop", "name": format!("p{nth}"), "uid": nth.to_string()});
        record(json!({"owner": owner, "outside_unknown": nth == 12}))
    };
    let agent = Agent::with((1..=12).map(of).collect());
    let out = agent.run("whois 192.0.2.11").out;
    assert!(
        out.contains("11. pod shop/p11, 1 connection\n12. pod shop/p12 (candidate), 1 connection"),
        "{out}"
    );
    let csv = agent.run("whois 192.0.2.11 -o csv").out;
    assert_eq!(
        Vec::from_iter(csv.lines().map(|row| row.contains(",true,false,"))).split_off(11),
        [false, true]
    );
}
