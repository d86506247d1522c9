//! Commands that `hazel-local` did not send, on a real session with `hazel-remote`. The script checks its log.

use std::path::Path;

use hazel_buf::{Buf, SharedBuf};
use hazel_control::{Identity, IdentityConfig, KeyDirectory, Role, Side};
use hazel_core::{IoError, Key, KeyId, Seal, SealedDevice, Version, random_bytes};
use hazel_link::{
    Client, ClientTunnel, Hello, Hosts, QueueName, SECURITY_CHUNK, SECURITY_PROTOCOL, Transport, WriterName,
};
use hazel_nvmf::host::{Completion, Controller, Error, IoQueue};
use hazel_nvmf::{Command, Nqn, Payload};
use hazel_tests::SECTOR;

use super::{IPS, endpoint, options, run};

/// It is the first of the namespace IDs, which a plain I/O queue uses unasked.
const QUEUE: QueueName = QueueName { session: 0, queue: 1 };

#[derive(Clone, Copy, Debug, PartialEq)]
enum Fault {
    None,
    Redirected,
    OtherSeals,
    OtherData,
    /// Sent by somebody who has the connection but not the session's secret.
    Injected,
    Repeated,
}

struct Meddler(IoQueue, Fault);

impl Transport for Meddler {
    async fn submit(
        &self,
        mut command: Command,
        mut payload: Payload<SharedBuf>,
        len: usize,
    ) -> Result<Completion, Error> {
        command = QUEUE.address(command);
        match self.1 {
            Fault::Redirected => command = command.with_blocks(1, command.block_count()),
            Fault::OtherSeals => payload.metadata = Buf::zeroed(payload.metadata.len()).freeze(),
            Fault::OtherData => payload.data = Buf::zeroed(payload.data.len()).freeze(),
            Fault::Repeated => {
                self.0
                    .submit(command, payload.clone(), len)
                    .await?
                    .into_success()
                    .expect("the first is genuine");
            }
            Fault::None | Fault::Injected => {}
        }
        self.0.submit(command, payload, len).await
    }
}

pub(super) fn variable<T: std::str::FromStr>(name: &str) -> T {
    std::env::var(name).ok().and_then(|value| value.parse().ok()).expect("the script sets it")
}

pub(super) fn subsystem() -> Nqn {
    hazel_link::subsystem(variable("DEVICE"))
}

/// Starts a session as `hazel-local` would.
pub(super) async fn session() -> Result<(Controller, Key), Box<dyn std::error::Error>> {
    let machine_key = Some(KeyDirectory(std::env::var("KEYS")?.into()).machine_key());
    let files = IdentityConfig {
        machine_key,
        ..IdentityConfig::in_dir(Path::new("/run/hazel/trusted"), Role::Local)
    };
    let identity = Identity::load(&files, Role::Local)?;
    let controller = Controller::connect(endpoint(IPS[0], 4421), options(subsystem())).await?;
    let (writer, hosts) = (
        WriterName(u64::from_le_bytes(random_bytes())),
        Hosts { boot: 1, are_local: true, accept_loss: false, is_behind: false },
    );
    let mut unsaid = Some(Hello {
        is_probe: false,
        volume: variable("VOLUME"),
        writer,
        hosts,
        resume: None,
        shared: false,
    });
    let mut tunnel = ClientTunnel::new(identity.client_config(Role::Remote), Role::Remote.server_name())?;
    loop {
        if let Some(hello) = unsaid.take_if(|_| !tunnel.tls().is_handshaking()) {
            tunnel.greet(hello, &identity.evidence(Side::Client.binding(tunnel.tls())?).await?)?;
        }
        let output = tunnel.take_output()?;
        if !output.is_empty() {
            controller.security_send(SECURITY_PROTOCOL, QUEUE.session, &output).await?;
        } else if let Some(answer) = tunnel
            .receive(&controller.security_receive(SECURITY_PROTOCOL, QUEUE.session, SECURITY_CHUNK).await?)?
        {
            answer.message?;
            return Ok((controller, tunnel.secret()?));
        }
    }
}

async fn connect(fault: Fault) -> (Controller, Client<Meddler>) {
    let (controller, secret) = session().await.expect("a session");
    let secret = if fault == Fault::Injected { Key::random() } else { secret };
    let queue = controller.ticket().open(1).await.expect("a queue");
    (controller, Client::new(Meddler(queue, fault), &secret, 1))
}

/// Two sectors, so that their data moves by an RDMA Read.
async fn write(client: &Client<Meddler>, byte: u8) -> Result<(), IoError> {
    let seal = Seal::new(Version { generation: 0, key_id: KeyId(1), counter: byte.into() }, [byte; 16]);
    client.write(0, Buf::copy_from(&[byte; 2 * SECTOR]).freeze(), &[seal; 2]).await
}

#[test]
#[ignore = "it runs in the guest"]
fn a_forged_injected_or_repeated_write_ends_its_session_and_does_not_land() {
    run(async {
        let (controller, client) = connect(Fault::None).await;
        write(&client, 1).await.unwrap();
        drop(controller);
        for (fault, kept) in [
            (Fault::Redirected, 1),
            (Fault::OtherSeals, 1),
            (Fault::OtherData, 1),
            (Fault::Injected, 1),
            (Fault::Repeated, 2),
        ] {
            let (controller, client) = connect(fault).await;
            assert_eq!(write(&client, 2).await, Err(IoError::Unavailable), "{fault:?}");
            controller.closed().await;

            let (_controller, client) = connect(Fault::None).await;
            let data = client.read(0, &mut [Seal::LOST; 2]).await.unwrap();
            assert!(*data == [kept; 2 * SECTOR], "{fault:?}");
        }
    });
}
