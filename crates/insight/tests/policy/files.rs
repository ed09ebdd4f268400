use podwire_insight::policy::Policies;
use serde_json::json;

use crate::{blocked, outside, pod, records};

const HEAD: &str =
    "apiVersion: networking.k8s.io/v1\nkind: NetworkPolicy\nmetadata: {name: a}\nspec:\n  podSelector: {}\n";

#[test]
fn lists_documents_and_json_are_all_read() {
    let item = json!({
        "apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", "status": {},
        "metadata": {"name": "a", "namespace": "default", "generation": 1, "annotations": {"a": "{}"}},
        "spec": {"podSelector": {}, "policyTypes": ["Ingress"], "ingress": null},
    });
    let bare_item = json!({"metadata": item["metadata"], "spec": item["spec"]});
    let history = records(&outside("192.0.2.1"), &pod("default", "web", json!({})), "tcp/80");
    for file in [
        format!("---\n# nothing\n---\n{HEAD}---\nkind: Service\nspec: {{ports: 1}}\n...\n"),
        format!("apiVersion: v1\nitems:\n- {item}\nkind: List\nmetadata:\n  resourceVersion: \"\"\n"),
        json!({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicyList", "items": [bare_item]})
            .to_string(),
        format!("{item:#}"),
    ] {
        assert_eq!(blocked(&file, &history)[0].policies, ["default/a"], "{file}");
    }
}

#[test]
fn other_kinds_of_policy_are_named_as_skipped() {
    let calico = "---\napiVersion: projectcalico.org/v3\nkind: NetworkPolicy\nspec: {selector: all()}";
    assert_eq!(
        Policies::read(&format!("{HEAD}{calico}"), "a").unwrap().skipped,
        ["projectcalico.org/v3 NetworkPolicy"]
    );
    assert!(Policies::read(calico, "a").unwrap_err().problem.contains("no NetworkPolicy"));
}

#[test]
fn what_the_api_server_would_refuse_is_named_with_its_line() {
    let peer = |text| format!("  ingress:\n  - from:\n    - {text}");
    let port = |text| format!("  egress:\n  - ports:\n    - {text}");
    for (rest, line, words) in [
        ("  ingres: []".to_owned(), 6, "ingress"),
        ("  policyTypes: [ingress]".to_owned(), 6, "Ingress"),
        ("  ingress: {from: []}".to_owned(), 6, "a list"),
        ("  egress:\n  - from: []".to_owned(), 7, "to"),
        ("  ingress:\n\t- {}".to_owned(), 7, ""),
        (format!("---\n{HEAD}"), 7, "twice"),
        (peer("{}"), 8, "podSelector"),
        (peer("podSelector: {app: web}"), 8, "matchLabels"),
        (peer("podSelector: {matchLabels: {tier: 1}}"), 8, "quotes"),
        (peer("podSelector: {matchExpressions: [{key: a, operator: In}]}"), 8, "values"),
        (peer("podSelector: {matchExpressions: [{key: a, operator: Equals}]}"), 8, "DoesNotExist"),
        (peer("ipBlock: {cidr: 10.0.0.1}"), 8, "10.0.0.0/8"),
        (peer("ipBlock: {cidr: 10.0.0.0/16, except: [10.1.0.0/24]}"), 8, "inside"),
        (peer("{ipBlock: {cidr: 10.0.0.0/8}, podSelector: {}}"), 8, "own item"),
        (peer("podSelector: {matchLabels: {app: 'web*'}}"), 8, "wildcards"),
        (port("port: 8080/TCP"), 8, "a name"),
        (format!("---\n{}", HEAD.replace("name: a", "name: b, namepsace: c")), 9, "namespace"),
        (port("port: 70000"), 8, "65535"),
        (port("port: '80'"), 8, "quotes"),
        (port("{port: 80, protocol: tcp}"), 8, "TCP"),
        (port("{port: 80, endPort: 79}"), 8, "endPort"),
        (port("{port: http, endPort: 90}"), 8, "endPort"),
    ] {
        let mistake = Policies::read(&format!("{HEAD}{rest}\n"), "default").unwrap_err();
        assert!(mistake.line == line && mistake.problem.contains(words), "{rest}\n{mistake}");
    }
}

#[test]
fn a_whole_clusters_policies_are_read() {
    let file: String = (0..1100)
        .map(|number| format!("---\n{}", HEAD.replace("name: a", &format!("name: a, namespace: n{number}"))))
        .collect();
    assert_eq!(Policies::read(&file, "default").unwrap().namespaces().count(), 1100);
}

#[test]
fn a_file_that_is_too_deep_or_that_aliases_multiply_is_refused() {
    let deep = format!("{HEAD}status: {}{}", "[".repeat(100), "]".repeat(100));
    let levels = (1..30).map(|level| format!("  a{level}: &a{level} [*a{0}, *a{0}]\n", level - 1));
    let multiplied = format!("{HEAD}status:\n  a0: &a0 [x]\n{}", levels.collect::<String>());
    for file in [deep, multiplied] {
        // The stack of a main thread. Unoptimised, the parser needs more than a test's.
        let thread = std::thread::Builder::new().stack_size(8 << 20);
        let read = move || Policies::read(&file, "default").err().unwrap().to_string();
        let refusal = thread.spawn(read).unwrap().join().unwrap();
        assert!(refusal.contains("the limit of"), "{refusal}");
    }
}

#[test]
fn many_policies_can_share_one_anchor() {
    let ports: String = (1..40).map(|port| format!("{{port: {port}}},")).collect();
    let item = |number: usize| {
        let spec =
            if number == 0 { format!("&all {{ingress: [{{ports: [{ports}]}}]}}") } else { "*all".into() };
        format!("- {{metadata: {{name: a, namespace: n{number}}}, spec: {spec}}}\n")
    };
    let items: String = (0..300).map(item).collect();
    let file = format!("apiVersion: networking.k8s.io/v1\nkind: NetworkPolicyList\nitems:\n{items}");
    let to = |port| records(&outside("192.0.2.1"), &pod("n299", "web", json!({})), port);
    assert_eq!(
        blocked(&file, &[to("tcp/39"), to("tcp/40")].concat()).iter().map(|it| it.port).collect::<Vec<_>>(),
        [40]
    );
}

#[test]
fn the_last_of_a_repeated_key_counts() {
    let history = records(&outside("192.0.2.1"), &pod("default", "web", json!({})), "tcp/80");
    let other = "kind: ConfigMap\nmetadata:\n  labels:\n    app: a\n    app: a\ndata: {a: .inf, b: !!binary /w==}\n---\n";
    for (first, last, kinds) in [("[]", "[{}]", 0), ("[{}]", "[]", 1)] {
        let file = format!("{other}{HEAD}  ingress: {first}\n  ingress: {last}\n");
        assert_eq!(blocked(&file, &history).len(), kinds, "{file}");
    }
}

#[test]
fn a_no_break_space_is_named_wherever_it_changes_the_meaning() {
    for (plain, odd) in [
        ("  podSelector", "\u{a0}\u{a0}podSelector"),
        ("kind: ", "kind:\u{a0}"),
        ("NetworkPolicy", "NetworkPolicy\u{a0}"),
        ("name: a", "name: a, namespace: shop\u{a0}"),
        ("podSelector: ", "podSelector:\u{a0}"),
    ] {
        let mistake = Policies::read(&HEAD.replace(plain, odd), "default").unwrap_err();
        assert!(mistake.problem.contains("no-break space (U+00A0)"), "{odd}: {mistake}");
    }
    assert!(Policies::read(&format!("# a\u{a0}note\n{HEAD}"), "default").is_ok());
}

#[test]
fn no_message_advises_a_programmer() {
    for rest in ["~: 1", "a: *b", "a: [", "<<: 1", "? [a]\n: 1", "a: !!int x", "a: &a [*a]"] {
        let problem = Policies::read(&format!("{HEAD}{rest}\n"), "default").unwrap_err().problem;
        assert!(
            ["Option", "serializ", "Policy", "budget"].iter().all(|it| !problem.contains(it)),
            "{problem}"
        );
    }
}
