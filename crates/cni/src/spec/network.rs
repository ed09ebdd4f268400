//! Networks, and the folder of files that define them.

use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};
use serde_json::Value;

use super::version::Version;
use super::{json, names};
use crate::error::listed;
use crate::{Context, Error, ErrorKind, Result, driver, files};

const MAX_FILE: u64 = 1 << 20;
const MAX_PLUGINS: usize = 64;

/// A network with its side folder merged in. The journal keeps it in this form.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Definition {
    pub(crate) name: String,
    /// Those that the file allows and we speak, highest first. Never empty.
    pub(crate) versions: Vec<Version>,
    pub(crate) disable_check: bool,
    pub(crate) disable_gc: bool,
    pub(crate) plugins: Vec<Plugin>,
}

/// One plugin's object. Its text is what counts; the value is for looking into it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub(crate) struct Plugin {
    pub(crate) text: String,
    value: Value,
}

/// Every file of a folder, in the order in which they count.
pub(crate) struct Folder {
    path: PathBuf,
    pub(crate) files: Vec<(PathBuf, Result<Definition>)>,
}

impl Plugin {
    pub(crate) fn kind(&self) -> &str {
        self.get("type").as_str().unwrap_or_default()
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.kind() == driver::TYPE
    }

    pub(crate) fn takes(&self, capability: &str) -> bool {
        self.get("capabilities")[capability] == true
    }

    /// Null if there is no such key, in any case.
    pub(crate) fn get(&self, key: &str) -> &Value {
        let mut members = self.value.as_object().into_iter().flatten();
        members.find(|(name, _)| name.eq_ignore_ascii_case(key)).map_or(&Value::Null, |(_, value)| value)
    }
}

impl TryFrom<String> for Plugin {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        let plugin = Self { value: json::parse(&text)?, text };
        let is_switches =
            |value: &Value| value.as_object().is_some_and(|all| all.values().all(Value::is_boolean));
        match plugin.kind() {
            "" if !plugin.get("plugins").is_null() => {
                Err("a list of \"plugins\" needs a file that ends in .conflist".into())
            }
            "" => Err("a plugin needs a \"type\", which is its program's name".into()),
            kind if kind.contains(['/', '\\', '\0']) || matches!(kind, "." | "..") => {
                Err(format!("the type {kind:?} must be a program's name, not a path"))
            }
            _ if !plugin.get("capabilities").is_null() && !is_switches(plugin.get("capabilities")) => {
                Err("\"capabilities\" must be an object of true and false".into())
            }
            _ => Ok(plugin),
        }
    }
}

impl From<Plugin> for String {
    fn from(plugin: Plugin) -> Self {
        plugin.text
    }
}

impl Definition {
    pub(crate) fn takes(&self, capability: &str) -> bool {
        self.plugins.iter().any(|plugin| plugin.takes(capability))
    }

    pub(crate) fn is_built_in(&self) -> bool {
        self.plugins.iter().all(Plugin::is_built_in)
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let is_list = path.extension().is_some_and(|ending| ending == "conflist");
        let (mut network, takes_more) =
            Self::parse(&text, is_list).map_err(|problem| broken(path, &problem))?;
        let side = path.with_file_name(&network.name);
        if takes_more && side.is_dir() {
            for name in files::names(&side)?.iter().filter(|name| name.ends_with(".conf")) {
                let path = side.join(name);
                network
                    .plugins
                    .push(read_text(&path)?.try_into().map_err(|problem: String| broken(&path, &problem))?);
            }
        }
        match network.plugins.len() {
            0 => Err(broken(
                path,
                &format!("line 1, column 1: it has no \"plugins\", nor has {}", side.display()),
            )),
            1..=MAX_PLUGINS => Ok(network),
            _ => Err(broken(path, &format!("it has more than {MAX_PLUGINS} plugins"))),
        }
    }

    /// Also says whether the side folder counts.
    pub(crate) fn parse(text: &str, is_list: bool) -> Result<(Self, bool), String> {
        let value = json::parse(text)?;
        let members = json::members(text);
        let raw = |key: &str| members.iter().rev().find(|(name, _)| name == key).map(|(_, raw)| *raw);
        let wrong = |key: &str, problem: &str| {
            format!("{}: {problem}", json::place_of(text, raw(key).unwrap_or(text.trim_start())))
        };
        let switch = |key: &str| match &value[key] {
            Value::Null => Ok(false),
            Value::Bool(on) => Ok(*on),
            other => (other.as_str().and_then(|word| word.to_ascii_lowercase().parse().ok()))
                .ok_or_else(|| wrong(key, &format!("\"{key}\" must be true or false"))),
        };
        if !value.is_object() {
            return Err(wrong("", "a network is a JSON object"));
        }
        let name =
            value["name"].as_str().ok_or_else(|| wrong("name", "the network needs a \"name\", as text"))?;
        names::check_network(name).map_err(|error| wrong("name", &error.to_string()))?;
        let versions = versions(&value).map_err(|(key, problem)| wrong(key, &problem))?;

        let takes_more = is_list && !switch("loadOnlyInlinedPlugins")?;
        let plugins = match (&value["plugins"], raw("plugins")) {
            _ if !is_list => vec![text.trim()],
            (Value::Array(items), Some(list)) if !items.is_empty() => json::parts(list),
            (Value::Null, _) if takes_more => Vec::new(),
            _ => return Err(wrong("plugins", "\"plugins\" must be a list of at least one plugin")),
        };
        let plugin = |raw: &str| {
            Plugin::try_from(raw.to_owned())
                .map_err(|problem| format!("{}: {problem}", json::place_of(text, raw)))
        };
        let network = Self {
            name: name.to_owned(),
            versions,
            disable_check: switch("disableCheck")?,
            disable_gc: switch("disableGC")?,
            plugins: plugins.into_iter().map(plugin).collect::<Result<_, _>>()?,
        };
        Ok((network, takes_more))
    }
}

/// The error has the key at fault.
fn versions(network: &Value) -> Result<Vec<Version>, (&'static str, String)> {
    let read = |key| match &network[key] {
        Value::Null => Ok(Vec::new()),
        one => {
            let all = if key == "cniVersion" { Value::Array(vec![one.clone()]) } else { one.clone() };
            let wrong = |_| {
                (
                    key,
                    "versions are written as in \"cniVersion\": \"1.0.0\", \"cniVersions\": [\"1.1.0\"]"
                        .into(),
                )
            };
            serde_json::from_value::<Vec<String>>(all).map_err(wrong)
        }
    };
    let mut named = [read("cniVersion")?, read("cniVersions")?].concat();
    named.retain(|text| !text.is_empty());
    let mut versions: Vec<_> = named.iter().filter_map(|text| Version::supported(text)).collect();
    versions.extend(named.is_empty().then_some(Version::OLDEST));
    versions.sort_by(|a, b| b.cmp(a));
    versions.dedup();
    if versions.is_empty() {
        return Err((
            "cniVersion",
            format!("version {} is unknown; use one of {}", listed(named), listed(Version::SUPPORTED)),
        ));
    }
    Ok(versions)
}

fn read_text(path: &Path) -> Result<String> {
    let bytes = files::read(path, MAX_FILE).cannot("read", path)?;
    podwire_text::decode(&bytes).map_err(|problem| broken(path, &problem.to_string()))
}

fn broken(path: &Path, problem: &str) -> Error {
    Error::invalid(format!("{}: {problem}", path.display()))
}

impl Folder {
    pub(crate) fn read(path: &Path) -> Result<Self> {
        let names = files::names(path)?.into_iter();
        let names =
            names.filter(|name| [".conflist", ".conf", ".json"].iter().any(|ending| name.ends_with(ending)));
        let paths = names.map(|name| path.join(name)).filter(|path| !path.is_dir());
        let mut files: Vec<(PathBuf, Result<Definition>)> = Vec::new();
        for path in paths {
            let network = Definition::read(&path).and_then(|network| {
                match files
                    .iter()
                    .find(|(_, other)| other.as_ref().is_ok_and(|other| other.name == network.name))
                {
                    None => Ok(network),
                    Some((first, _)) => Err(broken(
                        &path,
                        &format!(
                            "it is ignored, as {} defines {} too; rename one network",
                            first.display(),
                            network.name
                        ),
                    )),
                }
            });
            files.push((path, network));
        }
        Ok(Self { path: path.to_owned(), files })
    }

    pub(crate) fn networks(&self) -> impl Iterator<Item = &Definition> {
        self.files.iter().filter_map(|(_, network)| network.as_ref().ok())
    }

    pub(crate) fn problems(&self) -> impl Iterator<Item = &Error> {
        self.files.iter().filter_map(|(_, network)| network.as_ref().err())
    }

    pub(crate) fn find(&self, name: &str) -> Result<&Definition> {
        self.networks().find(|network| network.name == name).ok_or_else(|| {
            let known = listed(self.networks().map(|network| &network.name));
            let message =
                format!("no network in {} is called {name:?} (its networks: {known})", self.path.display());
            self.problems().fold(Error::new(ErrorKind::NotFound, message), Error::and)
        })
    }
}
