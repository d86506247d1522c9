//! What becomes of an RDMA address. This is worth running with and without the `rdma` feature.

use futures_lite::future::block_on;
use hazel_service::Address;

#[test]
fn an_rdma_address_needs_the_feature_and_never_opens_a_tcp_port() {
    let address: Address = "rdma://127.0.0.1:7".parse().unwrap();
    let resolved = block_on(address.resolve());
    if cfg!(feature = "rdma") {
        assert_eq!(resolved.unwrap(), ["127.0.0.1:7".parse().unwrap()]);
    } else {
        assert!(resolved.unwrap_err().to_string().contains("this build has no RDMA"));
    }
    assert_eq!(address.check_transport().is_ok(), cfg!(feature = "rdma"));
    assert!(hazel_service::bind(&address).unwrap_err().to_string().contains("only TCP"));
}
