//! The flags, keys and variables, against the files in `tests/pinned`.

use std::cell::RefCell;

use clap::{Arg, Command, CommandFactory};
use podwire_ident::Rule;
use podwire_insight::cost::Prices;
use podwire_lab::Pinned;
use serde_json::json;

use super::{key, merge, settings};
use crate::args::Cli;

/// Hidden ones too, each with the words that lead to it.
fn every_command() -> Vec<(String, Command)> {
    fn add(words: String, command: &Command, all: &mut Vec<(String, Command)>) {
        all.push((words.clone(), command.clone()));
        for inner in command.get_subcommands().filter(|inner| inner.get_name() != "help") {
            add(format!("{words} {}", inner.get_name()), inner, all);
        }
    }
    let (mut cli, mut all) = (Cli::command(), Vec::new());
    cli.build();
    add("podwire".to_owned(), &cli, &mut all);
    all
}

/// With the aliases, which no help shows.
fn spellings(arg: &Arg) -> String {
    let longs = arg.get_long().into_iter().chain(arg.get_all_aliases().unwrap_or_default());
    let mut words: Vec<String> = longs.map(|long| format!("--{long}")).collect();
    words.extend(arg.get_short().map(|short| format!("-{short}")));
    words.extend(arg.get_index().map(|index| format!("(argument {index})")));
    words.extend(arg.get_env().map(|variable| format!("${}", variable.display())));
    for value in arg.get_possible_values() {
        words.extend(value.get_name_and_aliases().map(|name| format!("={name}")));
    }
    words.join(" ")
}

#[test]
fn every_flag_is_pinned() {
    let mut pinned = Pinned::default();
    for (words, command) in every_command() {
        let mut flags: Vec<_> = command.get_arguments().map(spellings).collect();
        flags.sort();
        pinned.add(&words, &flags.join("\n"));
    }
    pinned.check("flags.txt");
}

#[test]
fn every_key_and_variable_is_pinned() {
    let mut pinned = Pinned::default();
    for (words, command) in every_command() {
        if !command.get_arguments().any(|arg| key(arg) == "config") {
            continue;
        }
        let line = |arg: &Arg| {
            let value = arg.get_value_names().and_then(<[_]>::first).map_or("", |name| name.as_str());
            format!("{} = {value}", key(arg))
        };
        let own = settings(&command, words == "podwire agent");
        let mut keys: Vec<_> = own.iter().filter(|arg| key(arg) != "config").map(line).collect();
        keys.sort();
        pinned.add(&format!("{words}: keys"), &keys.join("\n"));

        let typed: Vec<_> = words.split(' ').map(Into::into).collect();
        let asked = RefCell::new(Vec::new());
        let merged = merge(&typed, |name| {
            asked.borrow_mut().push(name.to_owned());
            None
        });
        merged.unwrap();
        let mut variables = asked.into_inner();
        variables.sort();
        pinned.add(&format!("{words}: variables"), &variables.join("\n"));
    }

    // The refusal of an unknown key lists the others.
    let listed = |refusal: String, before: &str| {
        refusal.split_once(before).unwrap().1.replace('`', "").replace(", ", "\n")
    };
    let rule = serde_json::from_value::<Rule>(json!({"unknown": 0})).unwrap_err();
    pinned.add("[[ident-rule]]: keys", &listed(rule.to_string(), "expected one of "));
    pinned.add("--prices: keys", &listed(Prices::read("unknown = 0").unwrap_err().to_string(), "; use "));
    pinned.check("settings.txt");
}
