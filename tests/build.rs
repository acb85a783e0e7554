//! The stand-in predecessor speaks the device plugin API from the same file as the agent.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let directory = "../crates/agent/proto";
    println!("cargo::rerun-if-changed={directory}");
    let descriptors = protox::compile(["deviceplugin.proto"], [directory])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
