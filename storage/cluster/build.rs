//! Compiles the service that nodes offer each other.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=../../proto/sonde/peer");
    let descriptors = protox::compile(["sonde/peer/v1/peer.proto"], ["../../proto"])?;
    tonic_prost_build::configure().bytes(".sonde.peer.v1").compile_fds(descriptors)?;
    Ok(())
}
