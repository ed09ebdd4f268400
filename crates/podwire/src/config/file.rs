//! Reads the TOML file of `--config`.

use std::any::TypeId;
use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};

use anyhow::{Context, anyhow, bail, ensure};
use clap::{Arg, ArgAction};
use podwire_ident::Rule;
use serde::Deserialize;
use serde::de::IntoDeserializer;
use toml::Spanned;
use toml::de::{DeTable, DeValue};

use super::{check, key};
use crate::args::nearest;

const MAX_BYTES: u64 = 1 << 20;

const RANGE: &str = "range";
const IDENT_RULE: &str = "ident-rule";

#[derive(Default)]
pub(super) struct Contents {
    /// Checked and written as on a command line, by their flags' names.
    pub(super) values: BTreeMap<String, String>,
    pub(super) ident_rules: Vec<Rule>,
}

pub(super) fn read(path: &Path, settings: &[Arg]) -> anyhow::Result<Contents> {
    let name = path.display();
    let text = podwire_text::read(path, MAX_BYTES)
        .map_err(|cause| anyhow!("cannot read {name}: {cause}; --config takes a TOML file"))?;
    let line_at = |offset: usize| 1 + text.bytes().take(offset).filter(|byte| *byte == b'\n').count();

    let table = DeTable::parse(&text).map_err(|error| {
        let line = line_at(error.span().unwrap_or_default().start);
        let typed = text.lines().nth(line - 1).unwrap_or_default().trim_start();
        let pasted =
            typed.chars().find(|c| "“”‘’\u{200b}".contains(*c) || (c.is_whitespace() && !c.is_ascii()));
        let pasted = pasted.map(|c| format!(" (the line holds U+{:04X}: retype it)", u32::from(c)));
        let word = typed.split(|c: char| c.is_whitespace() || "=:".contains(c)).next().unwrap_or_default();
        let form = match find(settings, word) {
            Ok(setting) => form(setting),
            Err(_) if typed.split('=').next().is_some_and(|key| key.contains(['/', '.'])) => {
                r#""10.20.0.0/16" = "orders-db", with quotes around the range"#.to_owned()
            }
            Err(_) => r#"key = "value""#.to_owned(),
        };
        anyhow!("{name}:{line}: {}{}; the form is {form}", error.message(), pasted.unwrap_or_default())
    })?;
    let mut entries: Vec<_> = table.get_ref().iter().collect();
    entries.sort_by_key(|(typed, _)| typed.span().start);
    let (mut values, mut ident_rules) = (BTreeMap::new(), Vec::new());
    for (typed, value) in entries {
        if matches!(typed.get_ref().replace('_', "-").strip_prefix(IDENT_RULE), Some("" | "s")) {
            let rules = read_rules(value).map_err(|(offset, problem)| {
                anyhow!("{name}:{}: {IDENT_RULE}: {problem}", line_at(offset))
            })?;
            ensure!(
                ident_rules.is_empty(),
                "{name}:{}: spell every [[{IDENT_RULE}]] alike, since their order matters",
                line_at(typed.span().start)
            );
            ident_rules = rules;
            continue;
        }
        if let ("range" | "ranges", Some(table), Ok(setting)) =
            (&**typed.get_ref(), value.get_ref().as_table(), find(settings, RANGE))
        {
            let ranges = read_ranges(table, setting)
                .map_err(|(offset, error)| anyhow!("{name}:{}: {error:#}", line_at(offset)))?;
            let is_first = ranges.is_empty() || values.insert(RANGE.to_owned(), ranges.join(",")).is_none();
            ensure!(is_first, "{name}:{}: {RANGE} is set twice", line_at(typed.span().start));
            continue;
        }
        let mut take = |typed: &str, value: &DeValue| {
            ensure!(
                !value.is_table(),
                "the file has no sections such as [{typed}]; write each key at the top"
            );
            let setting = find(settings, typed)?;
            // An empty list unsets a repeatable flag. For any other, its parser decides.
            if setting.get_value_delimiter().is_some()
                && matches!(setting.get_action(), ArgAction::Append)
                && value.as_array().is_some_and(|items| items.is_empty())
            {
                return Ok(());
            }
            let value = as_text(setting, value)?;
            check(setting, value.as_ref()).context(typed.to_owned())?;
            ensure!(values.insert(key(setting).to_owned(), value).is_none(), "{} is set twice", key(setting));
            Ok(())
        };
        take(typed.get_ref(), value.get_ref())
            .map_err(|error| anyhow!("{name}:{}: {error:#}", line_at(typed.span().start)))?;
    }
    Ok(Contents { values, ident_rules })
}

/// The error has its offset in the file.
fn read_rules(value: &Spanned<DeValue>) -> Result<Vec<Rule>, (usize, String)> {
    let rules = value.get_ref().as_array().ok_or_else(|| {
        (value.span().start, format!("begin each rule with [[{IDENT_RULE}]], in double brackets"))
    })?;
    let read = |rule: &Spanned<DeValue>| {
        Rule::deserialize(rule.clone().into_deserializer())
            .map_err(|error| (error.span().unwrap_or(rule.span()).start, error.message().to_owned()))
    };
    rules.iter().map(read).collect()
}

/// Each entry as the flag would have it. The error has its offset in the file.
fn read_ranges(table: &DeTable, setting: &Arg) -> Result<Vec<String>, (usize, anyhow::Error)> {
    const FORM: &str =
        r#"write a range as "10.20.0.0/16" = "orders-db", or = { name = "orders-db", zone = "a" }"#;
    let read = |network: &str, value: &DeValue| {
        let text = |key: &str| value.get(key).and_then(|part| part.get_ref().as_str());
        let names =
            match (value.as_str(), text("name"), text("zone"), value.as_table().map(|table| table.len())) {
                (Some(name), ..) | (_, Some(name), None, Some(1)) => name.to_owned(),
                (_, Some(name), Some(zone), Some(2)) => format!("{name}@{zone}"),
                _ => bail!(FORM),
            };
        let range = format!("{network}={names}");
        check(setting, range.as_ref()).map(|()| range)
    };
    table
        .iter()
        .map(|(network, value)| {
            read(network.get_ref(), value.get_ref()).map_err(|error| (network.span().start, error))
        })
        .collect()
}

fn find<'a>(settings: &'a [Arg], typed: &str) -> anyhow::Result<&'a Arg> {
    let name = typed.replace('_', "-");
    settings.iter().find(|setting| key(setting) == name).ok_or_else(|| {
        let typed: String = typed.chars().take(80).collect();
        match nearest(&typed.to_lowercase().replace('_', "-"), settings.iter().map(key)) {
            Some(meant) => anyhow!("unknown key {typed:?}; did you mean {meant}?"),
            None => anyhow!("unknown key {typed:?}; the keys are the command's flags, which --help lists"),
        }
    })
}

/// The text that the setting's parser is given. A name or a path must be quoted, since TOML would change `1_0`.
fn as_text(setting: &Arg, value: &DeValue) -> anyhow::Result<String> {
    let parsed = setting.get_value_parser().type_id();
    let is_list =
        setting.get_value_delimiter().is_some() || matches!(setting.get_action(), ArgAction::Append);
    let is_text = [TypeId::of::<String>(), TypeId::of::<OsString>(), TypeId::of::<PathBuf>()]
        .iter()
        .any(|id| parsed == *id);
    Ok(match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Array(items) if is_list => {
            let items: anyhow::Result<Vec<_>> =
                items.iter().map(|item| as_text(setting, item.get_ref())).collect();
            items?.join(",")
        }
        DeValue::Boolean(on) if parsed == TypeId::of::<bool>() => on.to_string(),
        DeValue::Float(number) if !is_text => number.as_str().to_owned(),
        DeValue::Integer(number) if !is_text || is_list => {
            i128::from_str_radix(number.as_str(), number.radix())
                .map_or_else(|_| number.as_str().to_owned(), |number| number.to_string())
        }
        _ => {
            bail!("{} cannot be a TOML {}; write it as in {}", key(setting), value.type_str(), form(setting))
        }
    })
}

/// A line that shows how a key is written.
fn form(setting: &Arg) -> String {
    match setting.get_default_values().first().and_then(|value| value.to_str()).unwrap_or_default() {
        "" => format!("{} = \"value\"", key(setting)),
        bare if DeValue::parse(bare).is_ok() => format!("{} = {bare}", key(setting)),
        text => format!("{} = \"{text}\"", key(setting)),
    }
}
