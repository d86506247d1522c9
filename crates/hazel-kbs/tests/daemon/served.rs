//! A deployment whose broker runs.

use std::fmt::Debug;

use futures_lite::future::block_on;
use hazel_catalog::{Change, Limits};
use hazel_control::{Broker, BrokerError, Identity, Role};
use hazel_service::Address;
use hazel_tests::wait_for;
use serde_json::Value;

use crate::deployment::{Deployment, key, name};
use crate::process::Process;

pub(crate) struct Served {
    pub(crate) address: Address,
    _process: Process,
    pub(crate) deployment: Deployment,
}

impl Served {
    pub(crate) fn new() -> Self {
        Self::start(Deployment::new())
    }

    pub(crate) fn start(deployment: Deployment) -> Self {
        let mut process = Process(deployment.command().spawn().unwrap());
        Self { address: process.ready(), _process: process, deployment }
    }

    /// It makes a new connection, and so shows new evidence.
    pub(crate) fn connect(&self, identity: &Identity) -> Broker {
        Broker::remote(std::slice::from_ref(&self.address), identity).unwrap()
    }

    pub(crate) fn client(&self, role: Role) -> Broker {
        self.connect(&self.deployment.identity(role))
    }

    #[track_caller]
    pub(crate) fn apply(&self, author: Role, change: Change) {
        block_on(self.client(author).apply([change])).unwrap();
    }

    pub(crate) fn add_tenant(&self, called: &str) -> Broker {
        let identity = self.deployment.issue(&self.deployment.new_files(called, Role::Tenant), Role::Tenant);
        let limits = Limits::default();
        self.apply(Role::Admin, Change::CreateTenant { name: name(called), key: key(&identity), limits });
        self.connect(&identity)
    }

    pub(crate) fn audited(&self, event: &str) -> Vec<Value> {
        let page = block_on(self.client(Role::Admin).audit(Vec::new())).unwrap();
        let lines = page.text.split_inclusive(|&byte| byte == b'\n').filter(|line| line.ends_with(b"\n"));
        let records = lines.map(|line| serde_json::from_slice::<Value>(line).unwrap());
        records.filter(|record| record["event"] == event).collect()
    }

    /// Waits, since a refused connection is recorded only after it has ended.
    #[track_caller]
    pub(crate) fn audited_refusal(&self, words: &str) -> Value {
        let find =
            || self.audited("refused").into_iter().find(|it| it["cause"].as_str().unwrap().contains(words));
        wait_for(&format!("a record of {words:?}"), || find().is_some());
        find().unwrap()
    }
}

#[track_caller]
pub(crate) fn assert_refused<T: Debug>(call: impl Future<Output = Result<T, BrokerError>>, words: &str) {
    let outcome = block_on(call);
    assert!(
        matches!(&outcome, Err(BrokerError::Refused(cause)) if cause.message.contains(words)),
        "{outcome:?}"
    );
}

/// Unlike a refusal, this makes a service drop all its volumes.
#[track_caller]
pub(crate) fn assert_denied<T: Debug>(call: impl Future<Output = Result<T, BrokerError>>, words: &str) {
    let outcome = block_on(call);
    assert!(matches!(&outcome, Err(BrokerError::Denied(cause)) if cause.contains(words)), "{outcome:?}");
}
