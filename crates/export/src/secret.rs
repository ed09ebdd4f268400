//! Passwords and tokens.

use std::fmt;
use std::path::PathBuf;

use crate::Failure;

const MAX_BYTES: u64 = 64 << 10;

/// Where a secret is. Its value is in no `Debug` and no error.
#[derive(Clone, Default)]
pub enum Secret {
    #[default]
    None,
    /// Read again for each request, so that it can rotate.
    File(PathBuf),
    Variable(&'static str, String),
}

impl Secret {
    /// The file if one is given, or else the first of `variables` that is set.
    pub fn find(file: Option<PathBuf>, variables: &[&'static str]) -> Self {
        let set = |name: &&'static str| {
            let value = std::env::var_os(name).filter(|value| !value.is_empty())?;
            Some(Self::Variable(name, value.to_string_lossy().into_owned()))
        };
        file.map(Self::File).or_else(|| variables.iter().find_map(set)).unwrap_or_default()
    }

    /// Without what an editor or `echo` puts around it. Only a variable can have spaces at its ends.
    pub fn read(&self) -> Result<String, Failure> {
        match self {
            Self::None => Ok(String::new()),
            Self::Variable(_, value) => {
                Ok(podwire_text::decode_lossy(value.as_bytes()).0.trim_matches('\n').to_owned())
            }
            Self::File(path) => {
                podwire_text::read(path, MAX_BYTES).map(|text| text.trim().to_owned()).map_err(|cause| {
                    Failure::new(
                        format!("cannot read {self}: {cause}"),
                        "give a short file that holds the secret",
                    )
                })
            }
        }
    }
}

/// Its place, not its value.
impl fmt::Display for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::None => f.write_str("none"),
            Self::File(path) => path.display().fmt(f),
            Self::Variable(name, _) => f.write_str(name),
        }
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Secret({self})")
    }
}
