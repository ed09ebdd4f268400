//! Generates the CRI client, with no need for `protoc`, and compiles the eBPF of the imitation of Cilium.

use std::env;
use std::error::Error;
use std::process::Command;

/// Each object's name, its source, and the bytes before the address in a value of its SNAT maps.
const OBJECTS: [(&str, &str, u8); 3] =
    [("sockets", "sockets", 0), ("packets", "packets", 32), ("packets-other-sizes", "packets", 40)];

fn main() -> Result<(), Box<dyn Error>> {
    println!("cargo::rerun-if-changed=proto/cri.proto");
    let descriptors = protox::compile(["cri.proto"], ["proto"])?;
    tonic_prost_build::configure().build_server(false).build_transport(false).compile_fds(descriptors)?;

    println!("cargo::rerun-if-changed=bpf");
    let clang = env::var("CLANG").unwrap_or_else(|_| "clang".to_owned());
    for (object, source, preamble) in OBJECTS {
        let status = Command::new(&clang)
            .args(["-target", "bpf", "-O2", "-Wall", "-Wextra", "-Werror", "-c"])
            .arg(format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH))
            .args([format!("-DPREAMBLE={preamble}"), format!("bpf/{source}.c")])
            .arg(format!("-o{}/{object}.o", env::var("OUT_DIR")?))
            .status()
            .map_err(|error| format!("cannot run {clang}: {error}; run scripts/setup.sh build"))?;
        if !status.success() {
            return Err(format!("{clang} could not compile bpf/{source}.c").into());
        }
    }
    Ok(())
}
