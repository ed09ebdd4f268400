//! Compiles the eBPF programs with clang.

use std::env;
use std::path::PathBuf;
use std::process::Command;

const CURE: &str = "podwire needs clang 14 or later and the kernel's headers \
                    (apt-get install clang linux-libc-dev); set CLANG to choose a compiler";

fn main() -> Result<(), String> {
    println!("cargo::rerun-if-changed=bpf");
    println!("cargo::rerun-if-env-changed=CLANG");
    let variable = |name| env::var(name).map_err(|error| format!("{name}: {error}"));
    let clang = variable("CLANG").unwrap_or_else(|_| "clang".to_owned());
    let target = if variable("CARGO_CFG_TARGET_ENDIAN")? == "big" { "bpfeb" } else { "bpfel" };

    let output = Command::new(&clang)
        // -g makes the BTF that describes the maps. v2 has no instruction that Linux 5.10 lacks.
        .args(["-target", target, "-mcpu=v2", "-O2", "-g", "-fdebug-compilation-dir=."])
        .args(["-Wall", "-Wextra", "-Werror"])
        // Debian keeps asm/types.h under the architecture's own folder.
        .arg(format!("-idirafter/usr/include/{}-linux-gnu", env::consts::ARCH))
        .args(["-c", "bpf/probe.c", "-o"])
        .arg(PathBuf::from(variable("OUT_DIR")?).join("probe.o"))
        .output()
        .map_err(|error| format!("cannot run {clang}: {error}; {CURE}"))?;
    if !output.status.success() {
        eprintln!("{}", String::from_utf8_lossy(&output.stderr));
        return Err(format!("{clang} could not compile bpf/probe.c; {CURE}"));
    }
    Ok(())
}
