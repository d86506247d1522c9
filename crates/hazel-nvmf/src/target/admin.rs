//! The admin side of a controller: properties, features, logs, events and the keep-alive timer.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::time::{Duration, Instant};

use hazel_buf::Buf;

use super::controller::{Controller, Stage};
use super::identify::{
    DISCOVERY_CHANGED, EVENT_REQUESTS, NAMESPACE_CHANGED, Notice, PATH_CHANGED, VERSION, identify, notices,
    supported_events,
};
use super::job::Job;
use super::logs::Window;
use super::port::Port;
use super::registry::{Membership, Registry};
use super::{NAMESPACE_ID, Reply, logs};
use crate::spec::fabrics::{PROPERTY_GET, PROPERTY_SET, property};
use crate::spec::{ALL_NAMESPACES, admin_opcode, feature, halves, log_page};
use crate::{Command, Status};

const HOST_BEHAVIOR_LEN: usize = 512;

#[derive(Default)]
struct Events {
    requests: Vec<Job>,
    enabled: u32,
    /// By their logs.
    notices: BTreeMap<u8, NoticeState>,
}

#[derive(Clone, Copy, Default)]
struct NoticeState {
    /// The [revision](Admin::revision) that the host last read the log for.
    acknowledged: u64,
    /// An event is reported once, and then not until the host has read its log.
    reported: bool,
}

pub(super) struct Admin {
    registry: Arc<Registry>,
    controller: Arc<Controller>,
    port: Port,
    configuration: u32,
    status: u32,
    io_queues: u16,
    host_behavior: u8,
    events: Events,
    keep_alive_ms: u32,
    last_alive: Instant,
    /// Whether the timer has been restarted for the last time.
    last_term: bool,
}

impl Admin {
    pub(super) fn new(membership: &Membership, port: Port, keep_alive_ms: u32, now: Instant) -> Self {
        let mut admin = Self {
            registry: membership.registry.clone(),
            controller: membership.controller.clone(),
            port,
            configuration: 0,
            status: 0,
            io_queues: membership.registry.limits.io_queues,
            host_behavior: 0,
            events: Events::default(),
            keep_alive_ms,
            last_alive: now,
            last_term: false,
        };
        let unread = |&notice: &Notice| {
            (notice.log, NoticeState { acknowledged: admin.revision(notice), reported: false })
        };
        admin.events.notices = notices(&admin.controller).iter().map(unread).collect();
        admin
    }

    /// When the controller ends unless its host is heard from.
    pub(super) fn expiry(&self) -> Instant {
        self.last_alive
            + match self.keep_alive_ms {
                0 => self.registry.limits.idle_time,
                ms => Duration::from_millis(ms.into()),
            }
    }

    /// Catches up with what the I/O queues have seen. A fenced controller gets one more timeout, in which its
    /// host can shut it down.
    pub(super) fn observe(&mut self, now: Instant) {
        if self.controller.is_fenced() {
            self.renew(now);
            self.last_term = true;
        } else if self.keep_alive_ms == 0 && self.controller.busy.swap(false, SeqCst) {
            self.renew(now);
        }
        self.renew_lease(now);
    }

    fn renew(&mut self, now: Instant) {
        if !self.last_term {
            self.last_alive = now;
        }
    }

    fn renew_lease(&self, now: Instant) {
        if self.controller.lease.as_ref().is_some_and(|lease| !lease.renew(now, self.expiry()))
            && !self.controller.has_ended()
        {
            self.registry.advance(&self.controller, Stage::Ended);
        }
    }

    /// Notes the arrival of any command.
    pub(super) fn heard(&mut self, now: Instant) {
        self.renew(now);
        self.renew_lease(now);
        self.registry.heard_from(&self.controller);
    }

    pub(super) fn is_ready(&self) -> bool {
        self.status & property::STATUS_READY != 0
    }

    /// Returns `None` for an event request, which waits for [`Self::next_event`].
    pub(super) fn execute(&mut self, job: &Job, data: &[u8]) -> Option<Reply> {
        let command = &job.command;
        let outcome = match (command.fabrics_kind(), command.opcode()) {
            (Some(PROPERTY_GET), _) => self.get_property(command).map(Reply::value),
            (Some(PROPERTY_SET), _) => Ok(self.set_property(command).into()),
            (Some(_), _) => Err(Status::INVALID_OPCODE),
            // Linux may still send one while it disables the controller, and logs an error as a fault.
            (_, admin_opcode::KEEP_ALIVE) => Ok(Status::SUCCESS.into()),
            _ if !self.is_ready() => Err(Status::COMMAND_SEQUENCE_ERROR),
            (_, admin_opcode::IDENTIFY) => {
                identify(command, &self.controller, &self.registry.limits, self.port.transport)
                    .map(Reply::data)
            }
            (_, admin_opcode::GET_LOG_PAGE) => self.get_log(command).map(Reply::data),
            (_, admin_opcode::GET_FEATURES) => self.get_feature(command),
            (_, admin_opcode::SET_FEATURES) => self.set_feature(command, data).map(Reply::value),
            // Bit 0 says that the command was not aborted, which is always allowed.
            (_, admin_opcode::ABORT) => Ok(Reply::value(1u8)),
            (_, admin_opcode::ASYNC_EVENT_REQUEST) if self.events.requests.len() < EVENT_REQUESTS.into() => {
                self.events.requests.push(*job);
                return None;
            }
            (_, admin_opcode::ASYNC_EVENT_REQUEST) => Err(Status::ASYNC_EVENT_LIMIT),
            _ => Err(Status::INVALID_OPCODE),
        };
        Some(outcome.unwrap_or_else(Reply::from))
    }

    /// Changes whenever this event is due.
    fn revision(&self, notice: Notice) -> u64 {
        match &self.controller.served {
            None => self.registry.generation(),
            Some(served) if notice == PATH_CHANGED => served.path_changes(),
            Some(served) => served.blocks(),
        }
    }

    fn state_of(&self, notice: Notice) -> NoticeState {
        self.events.notices.get(&notice.log).copied().unwrap_or_default()
    }

    pub(super) fn next_event(&mut self) -> Option<(Job, Reply)> {
        let is_due = |&&notice: &&Notice| {
            let NoticeState { acknowledged, reported } = self.state_of(notice);
            self.events.enabled & notice.bit != 0 && !reported && acknowledged != self.revision(notice)
        };
        let notice = notices(&self.controller).iter().find(is_due).filter(|_| self.is_ready())?;
        let job = self.events.requests.pop()?;
        self.events.notices.entry(notice.log).or_default().reported = true;
        const NOTICE: u8 = 2;
        Some((job, Reply::value(u32::from_le_bytes([NOTICE, notice.code, notice.log, 0]))))
    }

    fn get_property(&self, command: &Command) -> Result<u64, Status> {
        let is_wide = command.dword(10) & 7 == 1;
        match (command.dword(11), is_wide) {
            (property::CAPABILITIES, true) => {
                let (contiguous_queues, ready_within_15_s, nvm_command_set) = (1 << 16, 30 << 24, 1 << 37);
                let last_entry = u64::from(self.registry.limits.queue_depth - 1);
                Ok(last_entry | contiguous_queues | ready_within_15_s | nvm_command_set)
            }
            (property::VERSION, false) => Ok(VERSION.into()),
            (property::CONFIGURATION, false) => Ok(self.configuration.into()),
            (property::STATUS, false) => Ok(self.status.into()),
            _ => Err(Status::INVALID_FIELD),
        }
    }

    fn set_property(&mut self, command: &Command) -> Result<(), Status> {
        if command.dword(11) != property::CONFIGURATION || command.dword(10) & 7 != 0 {
            return Err(Status::INVALID_FIELD);
        }
        let configuration = command.dword(12);
        let was_enabled = self.configuration & property::CONFIGURATION_ENABLE != 0;
        self.configuration = configuration;
        match (was_enabled, configuration & property::CONFIGURATION_ENABLE != 0) {
            // After a reset, a host must connect afresh.
            (false, true) if self.controller.is_fenced() => self.status = property::STATUS_FATAL,
            (false, true) => {
                self.status = property::STATUS_READY;
                self.controller.io_queues.store(self.io_queues, SeqCst);
            }
            (true, false) => {
                self.status = 0;
                self.registry.advance(&self.controller, Stage::Fenced);
            }
            _ => {}
        }
        if configuration & property::CONFIGURATION_SHUTDOWN != 0 {
            self.status |= property::STATUS_SHUTDOWN_COMPLETE;
            self.registry.advance(&self.controller, Stage::Fenced);
        }
        Ok(())
    }

    fn get_log(&mut self, command: &Command) -> Result<Buf, Status> {
        let window = Window::of(command)?;
        let page = command.dword_bytes(10)[0];
        let Some(served) = &self.controller.served else {
            if page != log_page::DISCOVERY {
                return Err(Status::INVALID_LOG_PAGE);
            }
            let (generation, records) =
                self.registry.visible_to(&self.controller.association.host, self.port);
            self.acknowledge(command, DISCOVERY_CHANGED, generation);
            return Ok(window.onto_discovery(generation, &records));
        };
        let log = match page {
            log_page::ERRORS => served.health.error_log(),
            log_page::SMART if matches!(command.namespace(), 0 | NAMESPACE_ID | ALL_NAMESPACES) => {
                served.health.smart_log(served.presentation.lba_size())
            }
            log_page::SMART => return Err(Status::INVALID_NAMESPACE),
            log_page::FIRMWARE => logs::firmware(),
            log_page::EFFECTS => logs::effects(),
            log_page::CHANGED_NAMESPACES => {
                let blocks = served.blocks();
                let changed =
                    if blocks == self.state_of(NAMESPACE_CHANGED).acknowledged { 0 } else { NAMESPACE_ID };
                self.acknowledge(command, NAMESPACE_CHANGED, blocks);
                changed.to_le_bytes().into()
            }
            log_page::ANA => {
                let (changes, has_only_groups) = (served.path_changes(), command.dword_bytes(10)[1] & 1 == 1);
                self.acknowledge(command, PATH_CHANGED, changes);
                logs::path_state(changes, has_only_groups)
            }
            _ => return Err(Status::INVALID_LOG_PAGE),
        };
        Ok(window.onto(&log))
    }

    fn acknowledge(&mut self, command: &Command, notice: Notice, revision: u64) {
        const RETAIN_EVENT: u32 = 1 << 15;
        if command.dword(10) & RETAIN_EVENT == 0 {
            self.events.notices.insert(notice.log, NoticeState { acknowledged: revision, reported: false });
        }
    }

    fn queue_counts(&self) -> u32 {
        u32::from(self.io_queues - 1) * 0x1_0001
    }

    fn get_feature(&self, command: &Command) -> Result<Reply, Status> {
        let with_data = |data: &[u8], len| match command.transfer_len() == len {
            true => Ok(Reply::data(Buf::copy_from(data))),
            false => Err(Status::INVALID_DATA_LENGTH),
        };
        match command.dword_bytes(10)[0] {
            feature::ASYNC_EVENTS => Ok(Reply::value(self.events.enabled)),
            feature::KEEP_ALIVE_TIMER => Ok(Reply::value(self.keep_alive_ms)),
            _ if self.controller.served.is_none() => Err(Status::INVALID_FIELD),
            feature::NUMBER_OF_QUEUES => Ok(Reply::value(self.queue_counts())),
            feature::HOST_BEHAVIOR => with_data(&[self.host_behavior], HOST_BEHAVIOR_LEN),
            feature::HOST_IDENTIFIER => with_data(self.controller.association.host_id.as_bytes(), 16),
            other => fixed_feature(other).map(Reply::value),
        }
    }

    fn set_feature(&mut self, command: &Command, data: &[u8]) -> Result<u32, Status> {
        const SAVE: u32 = 1 << 31;
        if command.dword(10) & SAVE != 0 {
            return Err(Status::FEATURE_NOT_SAVEABLE);
        }
        let value = command.dword(11);
        match command.dword_bytes(10)[0] {
            feature::ASYNC_EVENTS => self.events.enabled = value & supported_events(&self.controller),
            feature::KEEP_ALIVE_TIMER => self.keep_alive_ms = value,
            _ if self.controller.served.is_none() => return Err(Status::INVALID_FIELD),
            feature::NUMBER_OF_QUEUES => return self.set_queue_count(value),
            feature::HOST_BEHAVIOR if data.len() == HOST_BEHAVIOR_LEN => self.host_behavior = data[0] & 1,
            feature::HOST_BEHAVIOR => return Err(Status::INVALID_DATA_LENGTH),
            feature::HOST_IDENTIFIER => return Err(Status::COMMAND_SEQUENCE_ERROR),
            other if fixed_feature(other)? == value => {}
            _ => return Err(Status::FEATURE_NOT_CHANGEABLE),
        }
        Ok(0)
    }

    fn set_queue_count(&mut self, value: u32) -> Result<u32, Status> {
        let (submission, completion) = halves(value);
        if submission.max(completion) == u16::MAX {
            return Err(Status::INVALID_FIELD);
        }
        if self.registry.has_open_queues(&self.controller) {
            return Err(Status::COMMAND_SEQUENCE_ERROR);
        }
        self.io_queues = self.registry.limits.io_queues.min(submission.min(completion) + 1);
        self.controller.io_queues.store(self.io_queues, SeqCst);
        Ok(self.queue_counts())
    }
}

/// The features that every controller must have, and that mean nothing here or cannot be changed.
fn fixed_feature(id: u8) -> Result<u32, Status> {
    match id {
        feature::VOLATILE_WRITE_CACHE => Ok(1),
        // No limit on a burst.
        feature::ARBITRATION => Ok(7),
        feature::POWER_MANAGEMENT
        | feature::TEMPERATURE_THRESHOLD
        | feature::ERROR_RECOVERY
        | feature::WRITE_ATOMICITY => Ok(0),
        _ => Err(Status::INVALID_FIELD),
    }
}
