//! A client for an S3 bucket, which only a build with the feature `s3` has.

use hazel_service::Failure;
use object_store::ObjectStore;

/// The bucket that the environment leads to, and its endpoint.
#[cfg(feature = "s3")]
pub(crate) fn connect(bucket: &str) -> Result<(Box<dyn ObjectStore>, String), Failure> {
    use object_store::aws::{AmazonS3Builder, AmazonS3ConfigKey};
    use object_store::{ClientConfigKey, RetryConfig};

    /// One of these must be set. Without any, the library would wait for a cloud's metadata service.
    const CREDENTIAL_VARIABLES: [&str; 5] = [
        "AWS_ACCESS_KEY_ID",
        "AWS_WEB_IDENTITY_TOKEN_FILE",
        "AWS_CONTAINER_CREDENTIALS_RELATIVE_URI",
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "AWS_METADATA_ENDPOINT",
    ];
    if CREDENTIAL_VARIABLES.iter().all(|name| std::env::var_os(name).is_none()) {
        return Err(Failure::usage(
            "S3 needs credentials: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_METADATA_ENDPOINT for an instance's role",
        ));
    }
    // Objects are sealed and requests are signed, so an endpoint needs no TLS.
    let mut builder = AmazonS3Builder::from_env()
        .with_allow_http(true)
        .with_retry(RetryConfig { max_retries: 6, ..RetryConfig::default() });
    if std::env::var_os("AWS_TIMEOUT").is_none() {
        // The library's 30 s would refuse a whole pack on a slow line.
        builder = builder.with_config(AmazonS3ConfigKey::Client(ClientConfigKey::Timeout), "10m");
    }
    let endpoint = builder.get_config_value(&AmazonS3ConfigKey::Endpoint).unwrap_or_default();
    let objects = builder.with_bucket_name(bucket).build().map_err(Failure::usage)?;
    Ok((Box::new(objects), endpoint.trim_end_matches('/').into()))
}

#[cfg(not(feature = "s3"))]
pub(crate) fn connect(_bucket: &str) -> Result<(Box<dyn ObjectStore>, String), Failure> {
    Err(Failure::usage(
        "this hazelctl was built without S3; use the package, or build it with `--features s3`",
    ))
}
