//! `podwire whois -` and `--file`.

use std::sync::atomic::Ordering;

use serde_json::{Value, json};

use crate::agent::{Agent, Ran, Script, a_reused_port, record};

const REPORTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/cli/reports");

/// Each answer's line, address, peer and time.
fn questions(ran: &Ran) -> Vec<String> {
    let words = |answer: &Value| {
        let fields =
            [&answer["line"], &answer["question"]["address"], &answer["question"]["peer"], &answer["at"]];
        fields.iter().filter(|field| !field.is_null()).map(ToString::to_string).collect::<Vec<_>>().join(" ")
    };
    ran.json().iter().map(|answer| words(answer).replace('"', "").replace(".000Z", "")).collect()
}

#[test]
fn one_report_saved_in_many_ways_gets_the_same_answers() {
    let agent = Agent::with(a_reused_port());
    let asked = |port, proto| json!({"address": format!("192.0.2.11:{port}"), "peer": "198.51.100.7:443", "proto": proto});
    let expected = [
        json!([asked(37250, "tcp"), "2026-01-06T09:15:00.000Z", "exact", "shop"]),
        json!([asked(37250, "tcp"), "2026-01-06T09:20:02.000Z", "exact", "ci"]),
        json!([asked(4431, "udp"), "2026-01-16T09:18:00.000Z", "none", null]),
    ];
    let paths: Vec<_> = std::fs::read_dir(REPORTS).unwrap().map(|entry| entry.unwrap().path()).collect();
    assert!(paths.len() > 10);
    for path in paths {
        let ran = crate::agent::run(agent.command("whois -o json --file").arg(&path));
        let gist = |row: &Value| {
            json!([row["question"], row["at"], row["answer"], row["matches"][0]["owner"]["namespace"]])
        };
        assert_eq!(ran.json().iter().map(gist).collect::<Vec<_>>(), expected, "{path:?}: {}", ran.err);
        assert_eq!(ran.code, 1, "{path:?}: {}", ran.err);
    }
}

#[test]
fn plain_lines_take_their_words_in_any_order_and_bad_ones_are_named() {
    let ran = Agent::with(a_reused_port()).feed(
        "whois - -o json --at 2026-01-06T09:15:00Z",
        "# from the ticket\n\n192.0.2.11#37250 # the first\n192.0.2.300:80\n192.0.2.11 6 Jan 2026 09:20:01\n\
         192.0.2.11,4431,198.51.100.7,443,tcp,1767690843\npeer 198.51.100.7\n192.0.2.11 soon\n\
         dst=198.51.100.7 src=2001:db8::11 spt=80 time=\"2026-01-06 09:00:00\"\n\
         192.0.2.11:80 Tue, 6 Jan 2026 03:14:03 CST\n192.0.2.11 70000\n",
    );
    let expected = [
        "3 192.0.2.11:37250 2026-01-06T09:15:00",
        "5 192.0.2.11 2026-01-06T09:20:01",
        "6 192.0.2.11:4431 198.51.100.7:443 2026-01-06T09:14:03",
        "7 198.51.100.7 2026-01-06T09:15:00",
        "9 [2001:db8::11]:80 198.51.100.7 2026-01-06T09:00:00",
        "10 192.0.2.11:80 2026-01-06T09:14:03",
    ];
    assert_eq!((questions(&ran), ran.code), (expected.map(String::from).into(), 2), "{}", ran.err);
    for words in
        ["line 4: \"192.0.2.300:80\" is not an address", "line 8: \"soon\" is not a time", "3 bad lines"]
    {
        assert!(ran.err.contains(words), "{words}: {}", ran.err);
    }
}

#[test]
fn columns_are_known_by_their_titles() {
    let agent = Agent::with(vec![]);
    for (text, expected) in [
        ("dst_ip;port;SRC_IP;port\n198.51.100.7;443;192.0.2.11;4431.0", "2 192.0.2.11:4431 198.51.100.7:443"),
        ("src,dst,port\n192.0.2.11,198.51.100.7,443", "2 192.0.2.11 198.51.100.7:443"),
        ("source,ip,port,dst_port\nhoneypot,192.0.2.11,4431,22", "2 192.0.2.11:4431 :22"),
        ("ip,protocol\n192.0.2.11,SSH", "2 192.0.2.11"),
        ("2026-01-06 09:14:03,192.0.2.11,4431", "1 192.0.2.11:4431 2026-01-06T09:14:03"),
        ("2026-01-06 10:14:03,120 +0100 192.0.2.11", "1 192.0.2.11 2026-01-06T09:14:03.120Z"),
        ("Id\tUser\tHost\tTime\n9\tcart\t2001:db8::11:4431\t12", "2 [2001:db8::11]:4431"),
        ("remote_addr|remote_port\n192.0.2.11|4431", "2 192.0.2.11:4431"),
        (
            "IP\tDate\tTime\tZone\n192.0.2.11\t25/12/2025\t9:14:03 PM\tAsia/Tokyo",
            "2 192.0.2.11 2025-12-25T12:14:03",
        ),
        ("ip,Time (UTC+2)\n192.0.2.11,2026-01-06 11:14:03", "2 192.0.2.11 2026-01-06T09:14:03"),
        ("ip,note\n192.0.2.1,\"two\nlines\"\n192.0.2.2,\"open\n192.0.2.3,x", "2 192.0.2.1;5 192.0.2.3"),
    ] {
        let ran = agent.feed("whois - -o json", text);
        assert_eq!(questions(&ran).join(";"), expected, "{}", ran.err);
    }
}

#[test]
fn no_date_time_zone_or_port_is_passed_over() {
    let agent = Agent::with(vec![]);
    for text in [
        "ip,port,Start Date,Start Time\n192.0.2.11,4431,2026-01-06,09:14:03",
        "ip,port,Date Seen,time\n192.0.2.11,4431,6 Jan 2026,09:14:03",
        "ip,port,Report Date (UTC+1),time\n192.0.2.11,4431,2026-01-06 00:00:00,10:14:03",
        "ip,port,logged,time,version\n192.0.2.11,4431,2026-01-06,09:14:03,1.2.26",
        "ip,port,time,Time Zone Offset\n192.0.2.11,4431,2026-01-06 18:14:03,+0900",
        "Source IP,Source TCP Port,time,Report ID\n192.0.2.11,4431,2026-01-06 09:14:03,7",
        "ip,tcp.srcport,time\n192.0.2.11,4431,2026-01-06 09:14:03",
        "\nsrc=192.0.2.11 spt=4431 rt=1767690843000",
        "\nsrc=192.0.2.11 spt=4431 rt=1767699999000 start=1767690843000",
        "\nsrc=192.0.2.11 spt=4431 created=2026-01-06 09:14:03",
        "\n2026-01-06 09:14:03 src=192.0.2.11 spt=4431",
    ] {
        let ran = agent.feed("whois - -o json", text);
        assert_eq!(questions(&ran), ["2 192.0.2.11:4431 2026-01-06T09:14:03"], "{text}: {}", ran.err);
    }
    for text in ["Source IP,Dest Port\n192.0.2.11,22", "src=192.0.2.11 dpt=22"] {
        assert_eq!(agent.feed("whois - -o json", text).json()[0]["question"]["peer"], ":22");
    }
    for text in ["ip,mappedPort\n192.0.2.11,4431", "dst,sport\n198.51.100.7,22"] {
        let ran = agent.feed("whois - -o json", text);
        assert!(questions(&ran).len() == 1 && ran.err.contains("was not used"), "{ran:?}");
    }
}

#[test]
fn a_line_that_may_mean_another_question_is_not_answered() {
    let agent = Agent::with(vec![]);
    for (text, words) in [
        (
            "ip,Start Date,End Date,time\n192.0.2.11,2026-01-06,2026-01-07,09:14:03",
            "\"Start Date\" and \"End Date\"",
        ),
        ("ip,filed,time\n192.0.2.11,2026-01-07 08:00:00,09:14:03", "dates in \"filed\""),
        ("ip,Date Seen,time\n192.0.2.11,,09:14:03\n,2026-01-06,09:14:03", "line 2: its date is empty"),
        ("ip,created\n192.0.2.11,20260106T091403Z", "\"created\" holds times"),
        ("ip,created\n192.0.2.11,2026-01-06_09:14:03", "\"created\" holds times"),
        ("ip,created\n192.0.2.11,03/04/2026", "\"created\" holds times"),
        ("src=192.0.2.11 sport=4431 created=2026-01-06T09:14:03Z", "\"created\" holds times"),
        ("src=192.0.2.11 sport=4431 time=", "its time is empty"),
        ("192.0.2.11,4431,03/04/2026 09:14\n192.0.2.11,4432,", "line 2: it has no time"),
        (
            "ip,time,Reporter Zone\n192.0.2.11,2026-01-06 09:14:03,+0900",
            "\"Reporter Zone\" would not be used",
        ),
        ("ip,date,Uhr\n192.0.2.11,2026-01-06,09:14", "\"Uhr\" holds times of day"),
        ("192.0.2.11 25 Dec 26 05:11:21", "ADDR:PORT"),
        ("192.0.2.11 2025 Dec 26 05:11:21", "ADDR:PORT"),
    ] {
        let ran = agent.feed("whois - -o json", text);
        assert!(ran.code == 2 && ran.out.is_empty() && ran.err.contains(words), "{text}: {ran:?}");
    }
}

#[test]
fn a_line_without_a_time_among_timed_ones_needs_at() {
    let (agent, text) = (Agent::with(vec![]), "192.0.2.11,4431,2026-01-06 09:14:03\n192.0.2.11,4432,");
    let ran = agent.feed("whois - -o json", text);
    assert!(
        ran.code == 2 && questions(&ran).len() == 1 && ran.err.contains("line 2: it has no time"),
        "{ran:?}"
    );
    let ran = agent.feed("whois - -o json --at 2026-01-06T09:15:00Z", text);
    assert_eq!(questions(&ran)[1], "2 192.0.2.11:4432 2026-01-06T09:15:00");
}

#[test]
fn a_number_that_cannot_be_part_of_the_date_is_a_port() {
    let text =
        "192.0.2.11 4431 Dec 26 05:11:21\n192.0.2.11 25 tcp Dec 26 05:11:21\n192.0.2.11:25 Dec 26 05:11:21";
    let asked = questions(&Agent::with(vec![]).feed("whois - -o json", text));
    let ends: Vec<_> = asked.iter().map(|question| question.split(' ').nth(1).unwrap()).collect();
    assert_eq!(ends, ["192.0.2.11:4431", "192.0.2.11:25", "192.0.2.11:25"]);
    assert!(asked.iter().all(|question| question.ends_with("-12-26T05:11:21")), "{asked:?}");
}

#[test]
fn doubtful_times_are_answered_with_a_warning() {
    let agent = Agent::with(vec![]);
    let soon = std::time::SystemTime::now() + std::time::Duration::from_secs(9 * 3600);
    let soon = &podwire_model::Timestamp::from(soon).to_string()[11..19];
    let flag = agent.feed(&format!("whois 192.0.2.11 --tz UTC --at {soon}"), "");
    let line = agent.feed("whois - --tz UTC", format!("192.0.2.11 {soon}"));
    for ran in [flag, line] {
        assert!(ran.code != 2 && ran.err.matches("a zone further east").count() == 1, "{ran:?}");
    }
}

#[test]
fn a_databases_client_list_gets_a_pod_and_a_process_for_each_client() {
    let psql = "\
shop=# select application_name, client_addr, client_port, backend_start from pg_stat_activity;
 application_name | client_addr | client_port |         backend_start
------------------+-------------+-------------+-------------------------------
                  |             |             | 2026-01-06 08:00:00.123456+00
 a|192.0.2.99|1   | 192.0.2.11  |       37250 | 2026-01-06 09:14:03.123456+00
 psql             |             |          -1 | 2026-01-06 09:30:00.123456+00
(3 rows)
";
    let mysql = "\
mysql> SHOW PROCESSLIST;
+----+-----------------+------------------+------+---------+------+
| Id | User            | Host             | db   | Command | Time |
+----+-----------------+------------------+------+---------+------+
|  9 | cart            | 192.0.2.11:37250 | shop | Sleep   |   12 |
|  5 | event_scheduler | localhost        | NULL | Daemon  | 9120 |
+----+-----------------+------------------+------+---------+------+
2 rows in set, 1 warning (0.00 sec)
";
    let redis = "\
127.0.0.1:6379> CLIENT LIST
id=3 addr=/run/redis.sock:0 laddr=/run/redis.sock:0 fd=7 name= age=0 idle=0 flags=U cmd=client|list


id=4 addr=192.0.2.11:37250 laddr=198.51.100.7:443 fd=8 name= age=12 idle=1 flags=N cmd=get user=default
";
    let agent = Agent::with(vec![record(json!({}))]);
    for (list, note) in [
        (psql, "\"backend_start\" is not when"),
        (mysql, "\"Host\" is our"),
        (redis, "\"laddr\" is the peer"),
    ] {
        let ran = agent.feed("whois -", list);
        let rows: Vec<Vec<_>> = ran.out.lines().skip(1).map(|row| row.split_whitespace().collect()).collect();
        assert!(ran.code == 0 && rows.len() == 1 && ran.err.contains(note), "{ran:?}");
        assert_eq!(rows[0][..2], ["5", "192.0.2.11:37250"]);
        assert_eq!(rows[0][4..8], ["now", "exact", "shop/cart-7d9f8b6c5-x2k4p", "node"]);
    }
}

#[test]
fn answers_keep_their_order_and_csv_has_a_row_for_each() {
    let input: String = (37_001..=37_300).map(|port| format!("192.0.2.11:{port}\n")).collect();
    let ran = Agent::with(vec![record(json!({}))]).feed("whois - -o csv", input);
    let rows: Vec<_> =
        csv::Reader::from_reader(ran.out.as_bytes()).into_records().map(Result::unwrap).collect();
    assert!(rows.iter().map(|row| row[0].parse::<usize>().unwrap()).eq(1..=300));
    assert_eq!((ran.code, &rows[249][4], &rows[250][4]), (1, "exact", "none"));
}

#[test]
fn what_cannot_be_read_for_sure_is_refused_with_the_cure() {
    let agent = Agent::with(vec![]);
    for (input, words) in [
        ("PK\x03\x04\x14\0\x06\0".to_owned(), "save it as CSV"),
        ("-[ RECORD 1 ]---\nclient_addr | 192.0.2.11".to_owned(), "print it as a table"),
        ("# nothing\n".to_owned(), "it has no question"),
        (format!("192.0.2.11\n{}", "x".repeat(70_000)), "line 2 is longer than 64KiB"),
        ("192.0.2.11\n".repeat(100_001), "more than 100000 lines"),
        (" ".repeat(33 << 20), "larger than 32MiB"),
        ("ip,logged\n192.0.2.11,2026-01-06 09:14:03".to_owned(), "column \"logged\" holds times"),
        ("ip,time\n192.0.2.11,".to_owned(), "line 2: its time is empty"),
        ("src_ip,client_ip\n192.0.2.11,192.0.2.12".to_owned(), "rename or remove one"),
        ("local,remote\n192.0.2.11,192.0.2.12".to_owned(), "depend on who made the list"),
    ] {
        let ran = agent.feed("whois -", input);
        assert!(ran.code == 2 && ran.out.is_empty() && ran.err.contains(words), "{words}: {ran:?}");
    }
}

#[test]
fn only_what_a_batch_leaves_open_is_asked_by_itself() {
    let script = Script { records: a_reused_port(), ..Script::default() };
    let asked_singly = script.asked_singly.clone();
    let lines = "203.0.113.9:37250 2026-01-06T09:20:02Z\nnonsense\n192.0.2.11:37250 2026-01-06T09:15:00Z udp\n\
                 192.0.2.11:37250 2026-01-06T09:15:00Z\n";
    let ran = Agent::start(script).feed("whois - -o json --public-address 203.0.113.9=192.0.2.11", lines);
    let gist = |row: &Value| json!([row["line"], row["answer"], row["matches"][0]["owner"]["namespace"]]);
    assert_eq!(
        Vec::from_iter(ran.json().iter().map(gist)),
        [json!([1, "exact", "ci"]), json!([3, "none", null]), json!([4, "exact", "shop"])]
    );
    assert_eq!(asked_singly.load(Ordering::Relaxed), 1);
}

#[test]
fn answers_too_large_to_hold_at_once_still_come_whole_and_in_order() {
    let owner =
        json!({"kind": "pod", "namespace": "shop", "name": "cart", "labels": {"a": "b".repeat(1 << 20)}});
    let script = Script { records: vec![record(json!({"owner": owner}))], ..Script::default() };
    let asked_singly = script.asked_singly.clone();
    let ran =
        Agent::start(script).feed("whois - -o csv", "192.0.2.11:37250 2026-01-06T09:15:00Z\n".repeat(66));
    let rows = ran.out.lines().skip(1).filter(|row| row.contains(",shop,cart,"));
    let lines = rows.map(|row| row.split(',').next().unwrap().parse::<usize>().unwrap());
    assert_eq!((Vec::from_iter(lines), asked_singly.load(Ordering::Relaxed)), (Vec::from_iter(1..=66), 0));
}
