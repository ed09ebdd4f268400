//! A transaction.

use podwire_kernel::netlink::{APPEND, CREATE, frame, put, put_nested, put_text};

use super::{
    CHAIN_HOOK, CHAIN_NAME, ELEMENT_DATA, ELEMENT_USERDATA, Element, Field, HOOK_NUMBER, RULE_CHAIN,
    RULE_EXPRESSIONS, RULE_HANDLE, RULE_USERDATA, Rule, SET_NAME, SUBSYSTEM, Table, Verdict, element_request,
    put_comment, put_value, put_words,
};

const BEGIN: u16 = 16;
const END: u16 = 17;
const NEWTABLE: u16 = 0;
const NEWCHAIN: u16 = 3;
const NEWRULE: u16 = 6;
const DELRULE: u16 = 8;
const NEWSET: u16 = 9;
const NEWSETELEM: u16 = 12;
const DELSETELEM: u16 = 14;

const CHAIN_TYPE: u16 = 7;
const HOOK_PRIORITY: u16 = 2;
const SET_FLAGS: u16 = 3;
const SET_KEY_TYPE: u16 = 4;
const SET_KEY_LENGTH: u16 = 5;
const SET_DATA_TYPE: u16 = 6;
const SET_DATA_LENGTH: u16 = 7;
const SET_ID: u16 = 10;
const SET_USERDATA: u16 = 13;
const IS_MAP: u32 = 8;
const VERDICT_TYPE: u32 = 0xffff_ff00;

/// Changes that the kernel makes together. Adding what exists already is no error.
#[derive(Default)]
pub(crate) struct Batch {
    messages: Vec<u8>,
    sets: u32,
}

/// Where a chain gets its packets, and at which priority.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Hook {
    FilterPrerouting(i32),
    FilterForward(i32),
    NatPrerouting(i32),
    NatOutput(i32),
    NatPostrouting(i32),
}

/// What a set's keys lead to.
#[derive(Clone, Copy, Debug)]
pub(crate) enum SetData<'a> {
    Nothing,
    Chains,
    Fields(&'a [Field]),
}

impl Batch {
    pub(crate) fn add_table(&mut self, table: &Table) {
        self.push(NEWTABLE, CREATE, &table.request());
    }

    /// Makes the chain if need be, and leaves it with exactly these rules.
    pub(crate) fn set_chain(&mut self, table: &Table, name: &str, hook: Option<Hook>, rules: &[Rule]) {
        let mut request = table.request_for(CHAIN_NAME, name);
        if let Some(hook) = hook {
            let (kind, number, priority) = match hook {
                Hook::FilterPrerouting(priority) => ("filter", 0, priority),
                Hook::FilterForward(priority) => ("filter", 2, priority),
                Hook::NatPrerouting(priority) => ("nat", 0, priority),
                Hook::NatOutput(priority) => ("nat", 3, priority),
                Hook::NatPostrouting(priority) => ("nat", 4, priority),
            };
            let words = [(HOOK_NUMBER, number), (HOOK_PRIORITY, priority.cast_unsigned())];
            put_nested(&mut request, CHAIN_HOOK, |hook| put_words(hook, &words));
            put_text(&mut request, CHAIN_TYPE, kind);
        }
        self.push(NEWCHAIN, CREATE, &request);
        self.push(DELRULE, 0, &table.request_for(RULE_CHAIN, name));
        rules.iter().for_each(|rule| self.append_rule(table, name, rule));
    }

    pub(crate) fn append_rule(&mut self, table: &Table, chain: &str, rule: &Rule) {
        let mut request = table.request_for(RULE_CHAIN, chain);
        put_nested(&mut request, RULE_EXPRESSIONS, |list| list.extend(&rule.expressions));
        put_comment(&mut request, RULE_USERDATA, rule.comment());
        self.push(NEWRULE, CREATE | APPEND, &request);
    }

    pub(crate) fn remove_rule(&mut self, table: &Table, chain: &str, handle: u64) {
        let mut request = table.request_for(RULE_CHAIN, chain);
        put(&mut request, RULE_HANDLE, &handle.to_be_bytes());
        self.push(DELRULE, 0, &request);
    }

    pub(crate) fn add_set(&mut self, table: &Table, name: &str, key: &[Field], data: SetData<'_>) {
        self.sets += 1;
        let mut request = table.request_for(SET_NAME, name);
        let (key_type, key_length) = Field::concatenation(key);
        put_words(
            &mut request,
            &[(SET_ID, self.sets), (SET_KEY_TYPE, key_type), (SET_KEY_LENGTH, key_length)],
        );
        match data {
            SetData::Nothing => {}
            SetData::Chains => put_words(&mut request, &[(SET_FLAGS, IS_MAP), (SET_DATA_TYPE, VERDICT_TYPE)]),
            SetData::Fields(fields) => {
                let (kind, length) = Field::concatenation(fields);
                put_words(
                    &mut request,
                    &[(SET_FLAGS, IS_MAP), (SET_DATA_TYPE, kind), (SET_DATA_LENGTH, length)],
                );
            }
        }
        // `nft` prints names backwards unless it is told that they are in the host's byte order.
        if matches!(key, [Field::InputName | Field::OutputName]) {
            put(&mut request, SET_USERDATA, &[&[0, 4][..], &1_u32.to_ne_bytes()].concat());
        }
        self.push(NEWSET, CREATE, &request);
    }

    pub(crate) fn add_element(&mut self, table: &Table, set: &str, element: &Element) {
        let request = element_request(table, set, &element.key, |more| {
            match &element.chain {
                Some(chain) => put_nested(more, ELEMENT_DATA, |data| Verdict::Jump(chain).put(data)),
                None if element.value.is_empty() => {}
                None => put_value(more, ELEMENT_DATA, &element.value),
            }
            put_comment(more, ELEMENT_USERDATA, &element.comment);
        });
        self.push(NEWSETELEM, CREATE, &request);
    }

    pub(crate) fn remove_element(&mut self, table: &Table, set: &str, key: &[u8]) {
        self.push(DELSETELEM, 0, &element_request(table, set, key, |_| {}));
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.messages.is_empty()
    }

    pub(super) fn finish(self) -> Option<Vec<u8>> {
        let edge = |kind| frame(kind, 0, 0, &[[0, 0], SUBSYSTEM.to_be_bytes()].concat());
        (!self.is_empty()).then(|| [edge(BEGIN), self.messages, edge(END)].concat())
    }

    fn push(&mut self, kind: u16, flags: u16, request: &[u8]) {
        self.messages.extend(frame(SUBSYSTEM << 8 | kind, flags, 0, request));
    }
}
