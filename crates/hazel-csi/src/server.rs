//! Answers gRPC on a Unix socket: the Identity service, and one more.

use std::convert::Infallible;
use std::path::Path;

use futures_lite::future::or;
use hazel_service::{Failure, Shutdown, SocketFile, announce};
use hyper::body::Incoming;
use hyper::server::conn::http2;
use hyper::service::service_fn;
use hyper_util::rt::{TokioExecutor, TokioIo};
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::server::NamedService;
use tonic::{Request, Response};

use crate::calls::Reply;
use crate::csi::identity_server::{Identity, IdentityServer};
use crate::csi::plugin_capability::{self, Type, VolumeExpansion, service, volume_expansion};
use crate::csi::{Empty, GetPluginCapabilitiesResponse, GetPluginInfoResponse, PluginCapability};

struct Plugin;

#[tonic::async_trait]
impl Identity for Plugin {
    async fn get_plugin_info(&self, _: Request<Empty>) -> Reply<GetPluginInfoResponse> {
        let (name, vendor_version) = (env!("CARGO_PKG_NAME").into(), env!("CARGO_PKG_VERSION").into());
        Ok(Response::new(GetPluginInfoResponse { name, vendor_version }))
    }

    async fn get_plugin_capabilities(&self, _: Request<Empty>) -> Reply<GetPluginCapabilitiesResponse> {
        let kinds = [
            Type::Service(plugin_capability::Service { r#type: service::Type::ControllerService.into() }),
            Type::VolumeExpansion(VolumeExpansion { r#type: volume_expansion::Type::Online.into() }),
        ];
        let capabilities = kinds.map(|kind| PluginCapability { r#type: Some(kind) }).into();
        Ok(Response::new(GetPluginCapabilitiesResponse { capabilities }))
    }

    /// A restart would not mend an outage of Hazel, so this does not ask it.
    async fn probe(&self, _: Request<Empty>) -> Reply<Empty> {
        Ok(Response::new(Empty {}))
    }
}

/// Returns at a signal. Each call may be cut short, since it can be repeated.
pub(crate) async fn serve<S>(path: &Path, service: S, shutdown: &Shutdown) -> Result<(), Failure>
where
    S: Service<hyper::Request<Incoming>, Response = hyper::Response<Body>, Error = Infallible, Future: Send>,
    S: Clone + Send + 'static,
{
    let (_file, listener) = SocketFile::bind(path)?;
    listener.set_nonblocking(true)?;
    let listener = tokio::net::UnixListener::from_std(listener)?;
    announce(format_args!("ready on {path:?}"));
    let accept = async {
        loop {
            let ((stream, _), service) = (listener.accept().await?, service.clone());
            // Generated services are always ready.
            let calls = service_fn(move |request: hyper::Request<Incoming>| {
                let mut service = service.clone();
                async move {
                    match request.uri().path().split('/').nth(1) {
                        Some(IdentityServer::<Plugin>::NAME) => {
                            IdentityServer::new(Plugin).call(request).await
                        }
                        _ => service.call(request).await,
                    }
                }
            });
            tokio::spawn(
                http2::Builder::new(TokioExecutor::new()).serve_connection(TokioIo::new(stream), calls),
            );
        }
    };
    let stop = async {
        shutdown.requested().await;
        Ok(())
    };
    or(stop, accept).await
}
