use std::time::Duration;

use super::*;

fn settle(flags: &[&str], variables: &[(&str, &str)], file: &[u8]) -> Result<Settings, String> {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("podwire.toml");
    std::fs::write(&path, file).unwrap();
    let words: Vec<_> = ["podwire"].iter().chain(flags).map(OsString::from).collect();
    let environment = |name: &str| match name {
        "PODWIRE_CONFIG" => Some(path.clone().into()),
        _ => variables.iter().find(|(known, _)| *known == name).map(|(_, value)| value.into()),
    };
    resolve(&words, environment)
        .map_err(|error| crate::one_line(&error).replace(&format!("{}/", folder.path().display()), ""))
}

#[test]
fn a_flag_beats_a_variable_beats_the_file_beats_the_default() {
    let Settings { socket, agent, .. } = settle(
        &["--socket", "/flag", "agent", "--retention", "1d", "--no-ebpf=false"],
        &[
            ("PODWIRE_RETENTION", "2d"),
            ("PODWIRE_MAX_DISK", "2GiB"),
            ("PODWIRE_CRI", ""),
            ("PODWIRE_PORT", "x"),
        ],
        b"socket = '/file'\nretention = '3d'\nmax-disk = '3GiB'\nno-ebpf = true\ntable_rows = 1_024\n\
          cri = 'unix:///run/cri.sock'",
    )
    .unwrap();
    assert_eq!((socket.to_str(), agent.retention.as_secs(), agent.no_ebpf), (Some("/flag"), 86400, false));
    assert_eq!((agent.max_disk, agent.table_rows), (2 << 30, 1024));
    assert_eq!((agent.cri.as_deref(), agent.idle_timeout), (Some("/run/cri.sock"), Duration::from_secs(120)));
}

#[test]
fn a_switch_can_come_from_any_source() {
    assert!(settle(&["agent", "--no-ebpf"], &[], b"").unwrap().agent.no_ebpf);
    assert!(settle(&["agent"], &[("PODWIRE_NO_EBPF", "1")], b"").unwrap().agent.no_ebpf);
    assert!(settle(&["agent"], &[], b"no_ebpf = true").unwrap().agent.no_ebpf);
    assert!(!settle(&["agent"], &[], b"").unwrap().agent.no_ebpf);
}

#[test]
fn files_read_the_same_however_they_were_saved() {
    let text = "\u{feff}# nœud\r\nnode-name = \"nœud\"\r\nsocket = '/file'\r\n";
    let utf16 = |bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect::<Vec<_>>();
    let (little, big) = (utf16(u16::to_le_bytes), utf16(u16::to_be_bytes));
    for file in [text.as_bytes(), text.replace('\n', "").as_bytes(), &little, &big] {
        let Settings { socket, agent, .. } = settle(&["agent"], &[], file).unwrap();
        assert_eq!((agent.node_name.as_deref(), socket.to_str()), (Some("nœud"), Some("/file")));
    }
}

#[test]
fn a_bad_file_gets_its_line_and_the_right_form() {
    for (file, start, cure) in [
        (&b"\nretension = '1d'"[..], ":2: unknown key \"retension\"", "did you mean retention?"),
        (b"retention = 14", ":1: retention: \"14\" is not a duration", "14d"),
        (b"retention = true", ":1: retention cannot be a TOML boolean", "retention = \"14d\""),
        (b"node-name = 1_0", ":1: node-name cannot be a TOML integer", "node-name = \"value\""),
        (b"[ranges]\n10.20.0.0/16 = 'db'", ":2: ", "with quotes around the range"),
        (b"[ranges]\nfd00:20::/32 = 'db'", ":2: ", "with quotes around the range"),
        (b"retention = 'long'", ":1: retention: \"long\" is not a duration", "14d"),
        (b"#\n\nmax-disk = 8GiB", ":3: ", "max-disk = \"8GiB\""),
        (b"max-disk\xc2\xa0= '8GiB'", ":1: ", "U+00A0"),
        (b"max-disk = 8", ":1: max-disk: ", "8GiB"),
        (b"table-rows: 64", ":1: ", "table-rows = 65536"),
        (b"table-rows = 63", ":1: table-rows: ", "from 64 to 4194304"),
        (b"data-dir = ''", ":1: data-dir: ", "empty"),
        (b"data-dir = '/a'\ndata_dir = '/b'", ":2: data-dir", "twice"),
        (b"[agent]\nretention = '1d'", ":1: ", "at the top"),
    ] {
        let message = settle(&["agent"], &[], file).err().unwrap();
        assert!(message.starts_with(&format!("podwire.toml{start}")) && message.contains(cure), "{message}");
    }
}

#[test]
fn a_file_that_is_not_a_short_text_is_named() {
    for (file, cause) in [
        (&b"\n# caf\xe9"[..], "line 2 is not UTF-8 text; save it as UTF-8"),
        (b"#\0\n\0", "line 1 is not UTF-8 text"),
        (&[b'#'; 2 << 20], "it is larger than 1MiB"),
    ] {
        let message = settle(&["agent"], &[], file).err().unwrap();
        assert!(message.starts_with(&format!("cannot read podwire.toml: {cause}")), "{message}");
    }
}

#[test]
fn a_bad_variable_is_named() {
    let message = settle(&["agent"], &[("PODWIRE_LOG_LEVEL", "loud")], b"").err().unwrap();
    assert!(message.starts_with("PODWIRE_LOG_LEVEL: \"loud\" is not one of off, error"), "{message}");
}

#[test]
fn a_repeatable_setting_is_a_list_in_every_source() {
    let (first, second) = ("203.0.113.9=10.0.0.4", "2001:db8:f::9=fd00::4");
    let expected = [first.parse().unwrap(), second.parse().unwrap()];
    for settings in [
        settle(
            &["agent", "--public-address", first, "--public-address", second],
            &[],
            b"public-address = []",
        ),
        settle(&["agent"], &[("PODWIRE_PUBLIC_ADDRESS", &format!("{first}, {second}"))], b""),
        settle(&["agent"], &[], format!("public_address = ['{first}', '{second}']").as_bytes()),
    ] {
        assert_eq!(settings.unwrap().agent.public_address, expected);
    }
    let listen =
        settle(&["agent"], &[], b"ident-listen = [':113', '192.0.2.11:1113']").unwrap().agent.ident_listen;
    assert_eq!(listen, ["[::]:113".parse().unwrap(), "192.0.2.11:1113".parse().unwrap()]);
}

#[test]
fn a_bad_ident_rule_is_named_with_its_line() {
    let good = "retention = '1d'\n[[ident-rule]]\nnamespace = 'personal-(.+)'\nreply = '$1'\n";
    assert_eq!(settle(&["agent"], &[], good.as_bytes()).unwrap().ident_rules.len(), 1);
    for (more, expected) in [
        ("[[ident-rule]]\npod = '('\nhide = true", "podwire.toml:5: ident-rule: "),
        (
            "[[ident-rule]]\nhide = true\nnamspace = 'a'",
            "podwire.toml:7: ident-rule: unknown field `namspace`",
        ),
        ("[[ident_rules]]\nhide = true", "podwire.toml:5: spell every [[ident-rule]] alike"),
    ] {
        let error = settle(&["agent"], &[], format!("{good}{more}").as_bytes()).err().unwrap();
        assert!(error.starts_with(expected), "{error}");
    }
    let error = settle(&["agent"], &[], b"[ident-rule]\nhide = true").err().unwrap();
    assert!(error.contains("double brackets"), "{error}");
}

#[test]
fn a_table_names_outside_ranges() {
    let file = b"[ranges]\n'10.20.0.0/16' = 'orders-db'\n'fd00:20::/32' = { name = 'cache', zone = 'a' }\n";
    let mut ranges: Vec<_> =
        settle(&["agent"], &[], file).unwrap().agent.range.iter().map(ToString::to_string).collect();
    ranges.sort();
    assert_eq!(ranges, ["10.20.0.0/16=orders-db", "fd00:20::/32=cache@a"]);
    for bad in ["'10.20.0.0/33' = 'a'", "'10.20.0.0/16' = { nmae = 'a' }", "'10.20.0.0/16' = 7"] {
        let error = settle(&["agent"], &[], format!("[ranges]\n{bad}").as_bytes()).err().unwrap();
        assert!(error.starts_with("podwire.toml:2: ") && error.contains("orders-db"), "{error}");
    }
}

#[test]
fn a_tunnels_lists_take_arrays_and_an_empty_one_lifts_no_limit() {
    let config = |file: &str| {
        let mut saved = tempfile::NamedTempFile::new().unwrap();
        std::io::Write::write_all(&mut saved, format!("ca-cert = 'ca'\n{file}").as_bytes()).unwrap();
        let words =
            ["podwire", "tunnel", "agent", "--config", saved.path().to_str().unwrap()].map(OsString::from);
        let Tunnel::Agent(agent) = resolve_tunnel(&words, |_| None).unwrap() else { panic!() };
        agent.config().map_err(|error| error.to_string())
    };
    let rules = config("proxy-server-host = ['a', 'b:1']\nallowed-ports = [10250, '80-81']").unwrap().rules;
    assert_eq!(rules.servers, ["a:8091", "b:1"]);
    assert_eq!(rules.allowed.ports, [10250..=10250, 80..=81]);
    assert!(config("allowed-ports = []").err().unwrap().contains("--allowed-ports is empty"));
    assert!(config("proxy-server-host = []").err().unwrap().contains("give 1 to 64 hosts"));
}
