use std::fs;
use std::os::unix::process::ExitStatusExt;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Map, Value, json};

use super::network::{Definition, Folder};
use super::outcome::Outcome;
use super::version::Version;
use super::{call, json};
use crate::error::listed;
use crate::process::Finished;

const LIST: &str = "{\n  \"cniVersion\": \"1.0.0\",\n  \"name\": \"apps\",\n  \"plugins\": [\n    {\"type\": \"bridge\"}\n  ]\n}\n";

fn folder(files: &[(&str, &[u8])]) -> Folder {
    let dir = tempfile::tempdir().unwrap();
    for (name, bytes) in files {
        fs::create_dir_all(dir.path().join(name).parent().unwrap()).unwrap();
        fs::write(dir.path().join(name), bytes).unwrap();
    }
    Folder::read(dir.path()).unwrap()
}

fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Definition, String> {
    folder(&[(name, bytes.as_ref())]).files.remove(0).1.map_err(|error| error.to_string())
}

fn kinds(network: &Definition) -> String {
    listed(network.plugins.iter().map(|plugin| plugin.kind()))
}

#[test]
fn a_file_reads_the_same_however_an_editor_saved_it() {
    let windows = format!("\u{feff}{}", LIST.replace('\n', "\r\n"));
    let wide: Vec<_> = windows.encode_utf16().flat_map(u16::to_le_bytes).collect();
    for bytes in [windows.as_bytes(), &wide, LIST.replace('\n', "\r").as_bytes()] {
        assert_eq!(read("a.conflist", bytes).unwrap(), read("a.conflist", LIST).unwrap());
    }
}

#[test]
fn a_broken_file_is_named_with_line_column_and_cause() {
    for (from, to, expected) in [
        ("\"apps\",", "\"apps\"", "a.conflist: line 4, column 3: expected `,` or `}`"),
        ("  \"name", "  // ours\n  \"name", "line 3, column 3: key must be a string; JSON has no comments"),
        ("\"apps\"", "“apps”", "line 3, column 11: expected value; JSON takes only plain double quotes"),
        ("\"apps\"", "\"../apps\"", "line 3, column 11: the network name \"../apps\" is not allowed"),
        ("\"name\"", "\"label\"", "line 1, column 1: the network needs a \"name\""),
        ("\"1.0.0\"", "\"1.0\"", "line 2, column 17: version 1.0 is unknown; use one of 0.1.0,"),
        ("\"1.0.0\"", "1.0", "line 2, column 17: versions are written as in"),
        ("\"bridge\"", "\"/bin/sh\"", "line 5, column 5: the type \"/bin/sh\" must be a program's name"),
        ("\"type\"", "\"kind\"", "line 5, column 5: a plugin needs a \"type\""),
        ("{\"type\": \"bridge\"}", "", "line 4, column 14: \"plugins\" must be a list of at least one"),
        ("\n}\n", "", "the file is cut short"),
        (LIST, "", "the file is empty"),
        (LIST, "[]", "a network is a JSON object"),
    ] {
        let error = read("a.conflist", LIST.replace(from, to)).unwrap_err();
        assert!(error.contains(expected), "{error}");
    }
    assert!(read("a.conf", LIST).unwrap_err().contains("needs a file that ends in .conflist"));
    assert!(read("a.conflist", b"{\n \"\xe9\"").unwrap_err().contains("line 2 is not UTF-8"));
    assert!(read("a.conflist", " ".repeat(2 << 20)).unwrap_err().contains("larger than 1024 KiB"));
}

#[test]
fn the_first_file_with_a_name_counts_whatever_its_ending() {
    let single = |kind| format!(r#"{{"name": "apps", "type": "{kind}"}}"#);
    let (off, json) = (single("off"), single("ptp"));
    let found = folder(&[
        ("0.conf.bak", off.as_bytes()),
        ("1.json", json.as_bytes()),
        ("2.conflist", LIST.as_bytes()),
    ]);
    let network = found.find("apps").unwrap();
    assert_eq!((&*kinds(network), &network.versions[..]), ("ptp", &[Version::OLDEST][..]));
    assert!(listed(found.problems()).contains("2.conflist: it is ignored, as"));
}

#[test]
fn the_side_folder_adds_plugins_unless_that_is_switched_off() {
    let with_side = |text: &str| {
        let side: [(&str, &[u8]); 2] =
            [("apps/b.conf", br#"{"type": "b"}"#), ("apps/a.conf", br#"{"type": "a"}"#)];
        folder(&[("n.conflist", text.as_bytes()), side[0], side[1]]).find("apps").map(kinds).ok()
    };
    assert_eq!(with_side(LIST).unwrap(), "bridge, a, b");
    assert_eq!(with_side(r#"{"name": "apps"}"#).unwrap(), "a, b");
    assert_eq!(with_side(&LIST.replacen('{', r#"{"loadOnlyInlinedPlugins": "True","#, 1)).unwrap(), "bridge");
    assert_eq!(with_side(r#"{"name": "apps", "loadOnlyInlinedPlugins": true}"#), None);
    assert!(read("n.conflist", r#"{"name": "apps"}"#).unwrap_err().contains("has no \"plugins\""));
}

#[test]
fn a_result_keeps_its_addresses_through_every_version() {
    let old = json!({"ip4": {"ip": "10.0.0.2/24", "gateway": "10.0.0.1", "routes": [{"dst": "0.0.0.0/0"}]},
                     "ip6": {"ip": "fd00::2/64", "routes": []}, "dns": {"nameservers": ["10.0.0.1"], "domain": "lab"}});
    let outcome = Outcome::read(old).unwrap();
    assert_eq!(listed(outcome.addresses("eth0")), "10.0.0.2/24, fd00::2/64");
    assert_eq!(outcome.dns().searches, ["lab"]);
    for version in Version::SUPPORTED {
        let written = outcome.in_version(version);
        assert_eq!(written["ips"][1]["version"] == "6", (Version::V0_3..Version::V1_0).contains(&version));
        assert_eq!(Outcome::read(written).unwrap(), outcome, "{version}");
    }
}

#[test]
fn a_failure_is_told_in_the_plugins_words_or_else_by_what_it_printed() {
    let told = |stdout: &str, stderr: &str| {
        let status = std::process::ExitStatus::from_raw(1 << 8);
        let error = call::failure(&Finished { status, stdout: stdout.into(), stderr: stderr.into() });
        (error.code(), error.to_string())
    };
    assert_eq!(
        told(r#"{"code": 11, "msg": "busy", "details": "a\nb"}"#, "log"),
        (Some(11), "busy: a b".into())
    );
    assert_eq!(told("", "panic\n"), (None, "panic (exit status: 1)".into()));
    assert_eq!(told("", ""), (None, "failed without a word (exit status: 1)".into()));
}

fn any_json() -> impl Strategy<Value = Value> {
    let keys = prop::sample::select(
        &["ips", "ip4", "ip", "address", "interface", "interfaces", "routes", "dns", "a\",:"][..],
    );
    let texts = prop::sample::select(&["10.0.0.2/24", "", "}],\\\"é"][..]);
    let leaf = prop_oneof![Just(Value::Null), (-1..3).prop_map(Value::from), texts.prop_map(Value::from)];
    leaf.prop_recursive(4, 32, 4, move |inner| {
        let members = prop::collection::vec((keys.clone(), inner.clone()), 0..4);
        prop_oneof![
            prop::collection::vec(inner, 0..4).prop_map(Value::from),
            members.prop_map(Value::from_iter)
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn unknown_keys_reach_the_plugin_unchanged(value in any_json()) {
        let plugin = format!("{:#}", json!({"type": "x", "own": value})).try_into().unwrap();
        let request = json::parse(&call::request(&plugin, "apps", Version::V1_0, Map::new())).unwrap();
        prop_assert_eq!(request, json!({"type": "x", "own": value, "name": "apps", "cniVersion": "1.0.0"}));
    }

    #[test]
    fn whatever_is_read_as_a_result_can_be_passed_on(value in any_json()) {
        if let Ok(outcome) = Outcome::read(value) {
            let passed = Outcome::read(outcome.in_version(Version::V0_4)).unwrap();
            prop_assert_eq!(passed.addresses("eth0"), outcome.addresses("eth0"));
        }
    }
}

#[test]
fn too_many_plugins_or_port_maps_and_too_long_a_name_are_refused() {
    let plugin = "{\"type\": \"bridge\"}";
    let with_plugins = |count| read("a.conflist", LIST.replace(plugin, &vec![plugin; count].join(",")));
    assert_eq!(with_plugins(64).unwrap().plugins.len(), 64);
    assert!(with_plugins(65).unwrap_err().contains("more than 64 plugins"));
    assert!(read("a.conflist", LIST.replace("apps", &"a".repeat(256))).unwrap_err().contains("at most 255"));

    let mut request = crate::Request::new("a".repeat(201), "apps");
    assert!(request.validate().unwrap_err().to_string().contains("at most 200"));
    let map = |port| json!({"hostPort": port, "containerPort": 80, "protocol": "tcp"});
    request.capabilities.insert("portMappings".into(), (1..=4097).map(map).collect());
    assert!(request.all_ports().unwrap_err().to_string().contains("at most 4096 port maps"));
}
