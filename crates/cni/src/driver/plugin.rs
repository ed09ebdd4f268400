//! The driver as a program of its own, for other runtimes.

use std::io::{self, Write};
use std::process::ExitCode;

use serde_json::{Value, json};

use crate::spec::call::Variables;
use crate::spec::code;
use crate::spec::version::Version;
use crate::{Error, ErrorKind, Result};

const MAX_REQUEST: u64 = 16 << 20;

/// Acts as the CNI plugin `podwire`: reads the `CNI_*` variables and standard input, and prints a result or an
/// error document. Return its value from `main`.
pub fn plugin_main() -> ExitCode {
    let variable = |name| std::env::var(name).unwrap_or_default();
    let variables = Variables {
        command: variable("CNI_COMMAND"),
        id: variable("CNI_CONTAINERID"),
        ifname: variable("CNI_IFNAME"),
        netns: std::env::var_os("CNI_NETNS").unwrap_or_default().into(),
        args: variable("CNI_ARGS"),
    };
    let request = if variables.command == "VERSION" { Ok(String::new()) } else { read_request() };
    let (document, status) = match request
        .clone()
        .and_then(|request| super::execute(super::Caller::Another, &variables, &request))
    {
        Ok(result) => (result, ExitCode::SUCCESS),
        Err(error) => {
            let request: Value = serde_json::from_str(&request.unwrap_or_default()).unwrap_or_default();
            let version =
                request["cniVersion"].as_str().and_then(Version::supported).unwrap_or(Version::V1_1);
            let code = error.code().unwrap_or(if error.kind() == ErrorKind::Timeout {
                code::TRY_LATER
            } else {
                code::OTHER
            });
            (Some(json!({"cniVersion": version, "code": code, "msg": error.to_string()})), ExitCode::FAILURE)
        }
    };
    document
        .map_or(Ok(()), |document| writeln!(io::stdout(), "{document}"))
        .map_or(ExitCode::FAILURE, |()| status)
}

fn read_request() -> Result<String> {
    let text =
        podwire_text::read_bytes(io::stdin(), MAX_REQUEST).and_then(|bytes| podwire_text::decode(&bytes));
    text.map_err(|cause| {
        let is_content = matches!(cause.kind(), io::ErrorKind::FileTooLarge | io::ErrorKind::InvalidData);
        let code = if is_content { code::UNDECODABLE } else { code::IO };
        Error::invalid(format!("cannot read the request: {cause}")).with_code(code)
    })
}
