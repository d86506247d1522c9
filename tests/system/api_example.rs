use std::path::Path;

use hazel_client::{
    Address, AttachOptions, Attached, Client, Code, Failure, Identity, IdentityConfig, NewVolume,
};

/// Makes the volume `data` unless it is there, and has a gateway serve it.
pub(crate) async fn provision(
    credential: &Path,
    broker: Address,
    gateway: Address,
) -> Result<Attached, Failure> {
    let identity = Identity::load_any(&IdentityConfig::credential(credential))?;
    let mut client = Client::connect(&[broker], &identity).await?.with_gateway(&gateway);
    let new = NewVolume::new("data".parse()?, 8 << 30);
    let volume = match client.create_volume(&new).await {
        Err(failure) if failure.code() == Code::Exists => client.volume(&new.name)?,
        outcome => outcome?,
    };
    client.attach(volume.id, &AttachOptions::default()).await
}
