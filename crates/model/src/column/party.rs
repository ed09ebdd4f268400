//! The fields of an owner or a peer that exports show one by one. Labels and named ports are in JSON alone.

use super::field::Cell;
use super::value::{Slot, Type, Value};
use crate::{Kind, Party, Record, named_enum};

named_enum! {
    /// Which of a record's two parties.
    Role, "owner or peer" {
        Owner = "owner",
        Peer = "peer",
    }
}

impl Role {
    #[inline]
    pub fn of(self, record: &Record) -> &Party {
        match self {
            Self::Owner => &record.owner,
            Self::Peer => &record.peer,
        }
    }

    pub fn of_mut(self, record: &mut Record) -> &mut Party {
        match self {
            Self::Owner => &mut record.owner,
            Self::Peer => &mut record.peer,
        }
    }
}

macro_rules! party_fields {
    (identity { $($shared:ident $shared_type:ident $shared_name:ident;)+ } party { $($own:ident $own_type:ident $own_name:ident;)+ }
     program { $($run:ident $run_name:ident;)+ }) => {
        /// One value of a [`Party`], named as in its JSON.
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        pub enum PartyField { $($shared,)+ $($own,)+
            $($run,)+ }

        impl PartyField {
            pub const ALL: &[Self] = &[$(Self::$shared,)+ $(Self::$own,)+ $(Self::$run,)+];

            pub const fn name(self) -> &'static str {
                match self { $(Self::$shared => stringify!($shared_name),)+ $(Self::$own => stringify!($own_name),)+
                    $(Self::$run => stringify!($run_name),)+ }
            }

            pub const fn value_type(self) -> Type {
                match self { $(Self::$shared => Type::$shared_type,)+ $(Self::$own => Type::$own_type,)+
                    $(Self::$run => Type::Text,)+ }
            }

            pub const fn is_of_identity(self) -> bool {
                matches!(self, $(Self::$shared)|+)
            }

            #[inline]
            pub fn get(self, party: &Party) -> Cell<'_> {
                match self {
                    $(Self::$shared => (&party.identity.$shared_name).into(),)+
                    $(Self::$own => party.$own_name.get().into(),)+
                    $(Self::$run => party.program.running().$run_name.get().into(),)+
                }
            }

            /// `None` if it cannot hold `value`, or is of the identity, which is shared and so set as a whole.
            pub fn set(self, party: &mut Party, value: &Value<'_>) -> Option<()> {
                match self {
                    $(Self::$own => party.$own_name.set(value),)+
                    $(Self::$run => {
                        let mut running = party.program.running().clone();
                        running.$run_name.set(value).map(|()| party.program = running.into())
                    })+
                    _ => None,
                }
            }
        }
    };
}

party_fields! {
    identity {
        Kind             Word   kind;
        Namespace        Text   namespace;
        Name             Text   name;
        Uid              Text   uid;
        Container        Text   container;
        Runtime          Text   runtime;
        Workload         Text   workload;
        WorkloadKind     Text   workload_kind;
        Service          Text   service;
        ServiceNamespace Text   service_namespace;
        Zone             Text   zone;
        Region           Text   region;
        HostNetwork      Flag   host_network;
        ServedByPods     Flag   served_by_pods;
        Image            Text   image;
    }
    party {
        Pid              Number pid;
        Process          Text   process;
        Node             Text   node;
        Watched          Flag   watched;
    }
    program {
        User             user;
        Exe              exe;
    }
}

impl From<&Kind> for Cell<'_> {
    fn from(kind: &Kind) -> Self {
        Self::Text(kind.name().into())
    }
}

impl From<&bool> for Cell<'_> {
    fn from(flag: &bool) -> Self {
        Self::Flag(*flag)
    }
}

impl<'a> From<&'a Option<String>> for Cell<'a> {
    fn from(text: &'a Option<String>) -> Self {
        text.as_deref().map_or(Self::Null, |text| Self::Text(text.into()))
    }
}

#[cfg(test)]
pub(crate) mod tests {
    use super::*;
    use crate::{Identity, Labels, NamedPort, Proto};

    /// Without `..`, so that a new field must be given a value here.
    pub(crate) fn full_party() -> Party {
        let text = |text: &str| Some(text.to_owned());
        let identity = Identity {
            kind: Kind::Pod,
            namespace: text("shop"),
            name: text("cart-1"),
            uid: text("u1"),
            container: text("main"),
            runtime: text("docker"),
            labels: Labels::from_iter([("app", "cart")]),
            workload: text("cart"),
            workload_kind: text("Deployment"),
            service: text("checkout"),
            service_namespace: text("front"),
            zone: text("a"),
            region: text("east"),
            namespace_labels: Labels::from_iter([("team", "b")]),
            ports: vec![NamedPort { name: "http".into(), port: 80, proto: Proto::TCP }],
            host_network: true,
            served_by_pods: true,
            image: text("registry.example/cart:1"),
        };
        Party {
            identity: identity.into(),
            pid: Some(7),
            process: Some("node".into()),
            node: Some("n2".into()),
            watched: true,
            program: crate::Program::new(Some(1000), Some("/usr/bin/node".into())),
        }
    }

    #[test]
    fn the_table_has_every_single_value_of_a_partys_json() {
        let party = full_party();
        let serde_json::Value::Object(mut json) = serde_json::to_value(&party).unwrap() else { panic!() };
        for field in PartyField::ALL {
            let value = json.remove(field.name()).unwrap();
            assert_eq!(value.to_string().trim_matches('"'), field.get(&party).to_string());
        }
        assert_eq!(Vec::from_iter(json.keys()), ["labels", "namespace_labels", "ports"]);
    }
}
