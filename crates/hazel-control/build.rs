//! Compiles the gRPC API without a system `protoc`.

const PROTO_ROOT: &str = "../../proto";

fn main() -> Result<(), Box<dyn std::error::Error>> {
    println!("cargo::rerun-if-changed={PROTO_ROOT}");
    let descriptors = protox::compile(
        ["hazel/v1/broker.proto", "hazel/admin/v1/admin.proto", "etcd/kv.proto"],
        [PROTO_ROOT],
    )?;
    tonic_prost_build::configure()
        .build_transport(false)
        .bytes(".hazel.admin.v1.Extent.data")
        .skip_debug([".hazel.v1.HostSecrets"])
        .type_attribute(".hazel.admin.v1.Portal", "#[derive(serde::Serialize)]")
        .compile_fds(descriptors)?;
    Ok(())
}
