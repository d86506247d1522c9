//! The admin queue of a host.

use std::time::Duration;

use hazel_buf::{Buf, SharedBuf};
use hazel_rt::{sleep, timeout};
use zerocopy::FromBytes;

use super::link::{Link, OwnedLink};
use super::table::MAX_DEPTH;
use super::{Completion, ControllerInfo, DiscoveryEntry, Error, NamespaceInfo, Options, Ticket};
use crate::spec::fabrics::{
    ADMIN_QUEUE_DEPTH, ANY_CONTROLLER, DiscoveryHeader, DiscoveryRecord, PROPERTY_GET, PROPERTY_SET, property,
};
use crate::spec::identify::{PAGE_LEN, cns};
use crate::spec::{ADMIN_CAPSULE_DATA, admin_opcode, feature, halves, log_page, wire_len};
use crate::{Command, Endpoint, ProtocolError};

/// Enabled, with commands of 64 bytes and completions of 16.
const ENABLED: u32 = property::CONFIGURATION_ENABLE | 6 << 16 | 4 << 20;
const NORMAL_SHUTDOWN: u32 = 1 << 14;
const STATUS_POLL_INTERVAL: Duration = Duration::from_millis(10);
/// A target may hold back this host's next controller until it has heard from this one.
const MAX_KEEP_ALIVE_INTERVAL: Duration = Duration::from_secs(1);
const MAX_DISCOVERY_RECORDS: usize = 1 << 16;
const DISCOVERY_ATTEMPTS: usize = 10;

/// A connection to a subsystem, kept alive from the thread that made it.
///
/// Dropping it closes the admin queue and every I/O queue.
pub struct Controller {
    admin: OwnedLink,
    info: ControllerInfo,
    ticket: Option<Ticket>,
    connect_timeout: Duration,
}

impl Controller {
    /// Connects, enables the controller, identifies it and its first namespace, and asks for I/O queues.
    pub async fn connect(endpoint: impl Into<Endpoint>, options: Options) -> Result<Self, Error> {
        if options.io_queues == 0 || options.queue_depth == 0 {
            return Err(Error::InvalidRequest("io_queues and queue_depth must be at least 1"));
        }
        if !(100..=u32::MAX.into()).contains(&options.keep_alive_timeout.as_millis()) {
            return Err(Error::InvalidRequest("keep_alive_timeout must be from 100 ms to 49 days"));
        }
        timeout(options.connect_timeout, Self::establish(endpoint.into(), options)).await?
    }

    async fn establish(endpoint: Endpoint, options: Options) -> Result<Self, Error> {
        let (mut admin, result) =
            OwnedLink::connect(endpoint, &options, (ANY_CONTROLLER, 0), ADMIN_QUEUE_DEPTH - 1).await?;
        let link = admin.link.clone();
        let max_depth = enable(&link).await?;
        let keep_alive_timeout = options.keep_alive_timeout;
        admin.guard(async move |link| keep_alive(link, keep_alive_timeout).await);

        let page = identify(&link, cns::CONTROLLER, 0).await?;
        let mut info = ControllerInfo::parse(
            &page,
            endpoint.transport,
            options.queue_depth.min(max_depth).clamp(1, MAX_DEPTH),
        )?;
        if result != u64::from(info.id) {
            return Err(Error::Unsupported("it demands authentication, or gave two controller IDs"));
        }
        let (connect_timeout, mut ticket) = (options.connect_timeout, None);
        if !options.subsystem.is_discovery() {
            info.io_queues = request_queues(&link, options.io_queues).await?;
            let namespace = first_namespace(&link, &info).await?;
            ticket = Some(Ticket::new(endpoint, options, info.clone(), namespace, link.fate.clone()));
        }
        Ok(Self { admin, info, ticket, connect_timeout })
    }

    /// The controller's identity and limits.
    pub fn info(&self) -> &ControllerInfo {
        &self.info
    }

    /// The subsystem's first namespace.
    ///
    /// # Panics
    /// If this was connected for [discovery](Options::discovery).
    pub fn namespace(&self) -> &NamespaceInfo {
        self.io().namespace()
    }

    /// What another thread needs to open I/O queues.
    ///
    /// # Panics
    /// If this was connected for [discovery](Options::discovery).
    pub fn ticket(&self) -> Ticket {
        self.io().clone()
    }

    fn io(&self) -> &Ticket {
        self.ticket.as_ref().expect("a discovery controller has no namespace and no I/O queues")
    }

    /// Submits any admin command, with up to 8 KiB of `data` or expecting `expected_len` bytes.
    pub async fn submit(
        &self,
        command: Command,
        data: SharedBuf,
        expected_len: usize,
    ) -> Result<Completion, Error> {
        if data.len() > ADMIN_CAPSULE_DATA || expected_len > self.info.transfer_bytes {
            return Err(Error::InvalidRequest("the transfer is larger than an admin command allows"));
        }
        self.admin.link.submit_admin(command, data, expected_len).await
    }

    /// Sends up to 8 KiB in a Security Send. `protocol` and `specific` are its SECP and SPSP fields.
    pub async fn security_send(&self, protocol: u8, specific: u16, data: &[u8]) -> Result<(), Error> {
        let command = security(admin_opcode::SECURITY_SEND, protocol, specific, data.len());
        self.submit(command, Buf::copy_from(data).freeze(), 0).await?.into_success().map(drop)
    }

    /// Fetches up to `max_len` bytes, at most 8 KiB, with a Security Receive. The command's result must say how
    /// many there are, as it does from this crate's target.
    pub async fn security_receive(&self, protocol: u8, specific: u16, max_len: usize) -> Result<Buf, Error> {
        let command = security(admin_opcode::SECURITY_RECEIVE, protocol, specific, max_len);
        let Completion { result, payload, .. } =
            self.submit(command, SharedBuf::default(), max_len).await?.into_success()?;
        let Some(len) = usize::try_from(result).ok().filter(|&len| len <= max_len) else {
            let error = Error::Protocol(ProtocolError::DataOutOfRange);
            self.admin.link.close(error.clone());
            return Err(error);
        };
        let mut data = payload.data;
        data.truncate(len);
        Ok(data)
    }

    /// Reads `len` bytes of a log page from `offset`. Both must be multiples of 4.
    pub async fn log_page(&self, page: u8, offset: u64, len: usize) -> Result<Buf, Error> {
        if len == 0 || !len.is_multiple_of(4) {
            return Err(Error::InvalidRequest("a log is read in whole dwords"));
        }
        let (low, high) = halves(wire_len(len / 4 - 1));
        let command = Command::new(admin_opcode::GET_LOG_PAGE, crate::spec::ALL_NAMESPACES)
            .with_dword(10, u32::from(page) | u32::from(low) << 16)
            .with_dword(11, high.into())
            .with_qword(12, offset);
        Ok(self.submit(command, SharedBuf::default(), len).await?.into_success()?.payload.data)
    }

    /// Lists the subsystems that this host may reach, once for each port, on a [discovery](Options::discovery) controller.
    pub async fn discover(&self) -> Result<Vec<DiscoveryEntry>, Error> {
        const RECORD_LEN: usize = size_of::<DiscoveryRecord>();
        for _ in 0..DISCOVERY_ATTEMPTS {
            let (generation, records) = self.discovery_header().await?;
            let (mut entries, end) = (Vec::new(), (1 + records) * RECORD_LEN);
            for offset in (RECORD_LEN..end).step_by(PAGE_LEN) {
                let part =
                    self.log_page(log_page::DISCOVERY, offset as u64, PAGE_LEN.min(end - offset)).await?;
                entries.extend(part.chunks(RECORD_LEN).filter_map(DiscoveryEntry::parse));
            }
            if self.discovery_header().await? == (generation, records) {
                return Ok(entries);
            }
        }
        Err(Error::Unsupported("its discovery log keeps changing"))
    }

    async fn discovery_header(&self) -> Result<(u64, usize), Error> {
        let bytes = self.log_page(log_page::DISCOVERY, 0, size_of::<DiscoveryHeader>()).await?;
        let parse =
            |header: &DiscoveryHeader| Some((header.generation.get(), header.records.get().try_into().ok()?));
        (DiscoveryHeader::ref_from_bytes(&bytes).ok().and_then(parse))
            .filter(|&(_, records)| records <= MAX_DISCOVERY_RECORDS)
            .ok_or(Error::Unsupported("its discovery log is too long"))
    }

    /// Resolves with the cause once the admin queue has ended, which closes every I/O queue too.
    pub async fn closed(&self) -> Error {
        self.admin.link.fate.wait().await
    }

    /// Closes the admin queue and every I/O queue at once, failing their outstanding commands.
    pub fn close(&self) {
        self.admin.link.close(Error::Closed);
    }

    /// Tells the target to shut the controller down, and closes it. This does not flush.
    pub async fn shutdown(self) -> Result<(), Error> {
        let link = &self.admin.link;
        let is_down = |status| status & property::STATUS_SHUTDOWN == property::STATUS_SHUTDOWN_COMPLETE;
        timeout(self.connect_timeout, configure(link, ENABLED | NORMAL_SHUTDOWN, is_down)).await?
    }
}

fn security(opcode: u8, protocol: u8, specific: u16, len: usize) -> Command {
    let selector = u32::from(protocol) << 24 | u32::from(specific) << 8;
    Command::new(opcode, 0).with_dword(10, selector).with_dword(11, wire_len(len))
}

async fn call(link: &Link, command: Command, expected_len: usize) -> Result<Completion, Error> {
    link.submit_admin(command, SharedBuf::default(), expected_len).await?.into_success()
}

/// Returns how many commands an I/O queue can hold.
async fn enable(link: &Link) -> Result<u16, Error> {
    let get = Command::fabrics(PROPERTY_GET).with_dword(10, 1).with_dword(11, property::CAPABILITIES);
    let capabilities = call(link, get, 0).await?.result;
    if capabilities >> 48 & 0xf != 0 {
        return Err(Error::Unsupported("its smallest page is over 4 KiB"));
    }
    configure(link, ENABLED, |status| status & property::STATUS_READY != 0).await?;
    Ok((capabilities & 0xffff) as u16)
}

/// Sets the configuration, and waits until the status has `followed`.
async fn configure(link: &Link, configuration: u32, followed: impl Fn(u32) -> bool) -> Result<(), Error> {
    let set =
        Command::fabrics(PROPERTY_SET).with_dword(11, property::CONFIGURATION).with_dword(12, configuration);
    call(link, set, 0).await?;
    loop {
        let get = Command::fabrics(PROPERTY_GET).with_dword(11, property::STATUS);
        match (call(link, get, 0).await?.result & 0xffff_ffff) as u32 {
            status if status & property::STATUS_FATAL != 0 => {
                return Err(Error::Unsupported("it reports a fatal error"));
            }
            status if followed(status) => return Ok(()),
            _ => sleep(STATUS_POLL_INTERVAL).await,
        }
    }
}

async fn identify(link: &Link, page: u8, namespace: u32) -> Result<Buf, Error> {
    let command = Command::new(admin_opcode::IDENTIFY, namespace).with_dword(10, page.into());
    Ok(call(link, command, PAGE_LEN).await?.payload.data)
}

async fn request_queues(link: &Link, wanted: u16) -> Result<u16, Error> {
    let command = Command::new(admin_opcode::SET_FEATURES, 0)
        .with_dword(10, feature::NUMBER_OF_QUEUES.into())
        .with_dword(11, u32::from(wanted - 1) * 0x1_0001);
    let (submission, completion) = halves((call(link, command, 0).await?.result & 0xffff_ffff) as u32);
    Ok((wanted - 1).min(submission).min(completion) + 1)
}

async fn first_namespace(link: &Link, controller: &ControllerInfo) -> Result<NamespaceInfo, Error> {
    let list = identify(link, cns::ACTIVE_NAMESPACES, 0).await?;
    let id = list.first_chunk().map(|&id| u32::from_le_bytes(id)).filter(|&id| id != 0);
    let id = id.ok_or(Error::Unsupported("the subsystem has no namespace"))?;
    NamespaceInfo::parse(id, &identify(link, cns::NAMESPACE, id).await?, controller)
}

async fn keep_alive(link: &Link, limit: Duration) -> Error {
    loop {
        sleep((limit / 4).min(MAX_KEEP_ALIVE_INTERVAL)).await;
        match timeout(limit, call(link, Command::new(admin_opcode::KEEP_ALIVE, 0), 0)).await {
            Ok(Ok(_)) => {}
            Ok(Err(Error::Failed(status))) => return Error::KeepAliveRefused(status),
            Ok(Err(error)) => return error,
            Err(elapsed) => return elapsed.into(),
        }
    }
}
