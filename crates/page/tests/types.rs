//! The page's types for a record come from the table of columns.

use std::fs;

use podwire_model::Type;
use podwire_model::export::{Export, Field, PartyField, Role};

const PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/web/src/record.ts");

fn property(name: &str, field: Field) -> String {
    let (is_optional, type_name) = match field.value_type() {
        Type::Flag => (true, "true"),
        Type::Number => (field.is_optional(), "number"),
        Type::Party => (false, "Party"),
        Type::Id | Type::Time | Type::Address | Type::Word | Type::Text => (field.is_optional(), "string"),
    };
    format!("  {name}{}: {type_name};\n", if is_optional { "?" } else { "" })
}

#[test]
fn the_pages_record_has_the_columns() {
    let party: String = PartyField::ALL
        .iter()
        .map(|field| property(field.name(), Field::OfParty(Role::Peer, *field)))
        .collect();
    let flow: String = Export::Json.fields().iter().map(|(name, field)| property(name, *field)).collect();
    let source = format!(
        "// Written by crates/page/tests/types.rs from the record's columns. Do not edit.\n\n\
         export interface Party {{\n{party}}}\n\nexport interface Flow {{\n{flow}}}\n"
    );
    if std::env::var_os("PODWIRE_PIN").is_some_and(|value| value == "1") {
        fs::write(PATH, &source).unwrap();
    }
    assert_eq!(
        fs::read_to_string(PATH).unwrap(),
        source,
        "run this test with PODWIRE_PIN=1, and commit {PATH}"
    );
}
