//! Compiles the CSI messages without a system `protoc`.

const PROTO_ROOT: &str = "../../proto/csi";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO_ROOT}");
    let descriptors = protox::compile(["csi.proto"], [PROTO_ROOT])?;
    Ok(tonic_prost_build::configure().build_client(false).build_transport(false).compile_fds(descriptors)?)
}
