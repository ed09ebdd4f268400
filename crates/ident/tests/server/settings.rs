//! Mistakes in templates and rules.

use podwire_ident::Template;

use crate::rules;

#[track_caller]
fn assert_says(message: &str, expected: &str) {
    assert!(message.contains(expected) && !message.contains('\n'), "{message}");
}

#[test]
fn a_bad_template_is_refused_in_one_line() {
    for (template, expected) in [
        (" ", "is empty"),
        ("{pod}", "unknown field \"pod\"; the fields are {namespace}, {name}"),
        ("{name", "stray {"),
        ("name}", "stray }"),
        ("$1", "no such group"),
        ("${name}", "write a field as {name}"),
        ("$é", "stray $"),
        ("a:{name}", "holds ':'"),
        ("a\nb", "holds '\\n'"),
        (&"a".repeat(101), "too long"),
    ] {
        assert_says(&template.parse::<Template>().unwrap_err().to_string(), expected);
    }
}

#[test]
fn a_bad_rule_is_refused_in_one_line() {
    for (rule, expected) in [
        ("namespace = 'a'", "exactly one of"),
        ("hide = false", "exactly one of"),
        ("hide = true, reply = 'a'", "exactly one of"),
        ("hide = true, system = 'UNIX'", "system goes with reply"),
        ("hide = true, namspace = 'a'", "unknown field `namspace`"),
        ("hide = true, pod = ''", "is empty"),
        ("hide = true, pod = 'a)|(b'", "is malformed"),
        ("hide = true, pod = 'irc-*'", "uses * as a shell does"),
        ("hide = true, pod = '*'", "uses * as a shell does"),
        ("hide = true, pod = 'irc–bot'", "U+2013"),
        ("pod = '(a)', reply = '$2'", "no such group"),
        ("pod = 'irc', forward-port = 1113", "say whose pods may"),
        ("namespace = 'irc', forward-port = 0", "from 1 to 65535"),
        ("namespace = 'irc', forward-port = 65649", "from 1 to 65535"),
        ("namespace = 'irc', forward-port = 'ident'", "from 1 to 65535"),
    ] {
        assert_says(&rules(&format!("rule = [{{ {rule} }}]")).unwrap_err(), expected);
    }
    rules("rule = [{ namespace = 'irc', forward_port = '1113' }]").unwrap();
    rules(r"rule = [{ hide = true, pod = '^irc-\d*[a-z]*(-x)*.*$' }]").unwrap();
}
