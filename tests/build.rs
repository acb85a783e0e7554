//! The stand-in predecessor and the tests speak the kubelet's APIs from the same files as the agent.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let directory = "../crates/agent/proto";
    println!("cargo::rerun-if-changed={directory}");
    let descriptors = protox::compile(["deviceplugin.proto", "podresources.proto"], [directory])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
