//! Generates the packets' types, without `protoc`.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto/tunnel.proto");
    prost_build::Config::new().compile_fds(protox::compile(["tunnel.proto"], ["proto"])?)?;
    Ok(())
}
