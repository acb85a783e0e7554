//! Generates the gRPC code with a compiler written in Rust, so that no `protoc` is needed.

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed=proto");
    let files = ["deviceplugin", "podresources", "cri", "dra", "registration", "container_setup"];
    let descriptors = protox::compile(files.map(|name| format!("{name}.proto")), ["proto"])?;
    Ok(tonic_prost_build::configure().compile_fds(descriptors)?)
}
