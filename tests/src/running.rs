//! The processes that serve a deployment.

use std::net::SocketAddr;

use hazel_nvmf::host::{Error, Options};
use hazel_nvmf::{Endpoint, Nqn, Transport};
use nix::sys::signal::Signal;

use crate::{Client, Deployment, Mode, Process, Service};

/// A deployment's running services. Dropping it kills them.
pub struct Hazel<'a> {
    deployment: &'a Deployment,
    running: Vec<(Service, Process)>,
    /// Kept for their logs.
    ended: Vec<Process>,
}

impl Deployment {
    /// Starts all services, and waits until they are ready.
    #[track_caller]
    pub fn start(&self, mode: Mode) -> Hazel<'_> {
        let mut hazel = Hazel::stopped(self);
        for &service in mode.services() {
            hazel.start(service);
        }
        hazel
    }
}

impl<'a> Hazel<'a> {
    /// With no service running yet.
    pub fn stopped(deployment: &'a Deployment) -> Self {
        Self { deployment, running: Vec::new(), ended: Vec::new() }
    }

    /// Takes over a service that the test started in its own way.
    pub fn adopt(&mut self, service: Service, process: Process) -> &mut Process {
        self.running.push((service, process));
        self.process(service)
    }

    /// Starts a service, and waits until it is ready.
    #[track_caller]
    pub fn start(&mut self, service: Service) {
        self.adopt(service, self.deployment.spawn(service)).wait_ready();
    }

    /// A running service.
    #[track_caller]
    pub fn process(&mut self, service: Service) -> &mut Process {
        let index = self.index(service);
        &mut self.running[index].1
    }

    /// All running services.
    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.running.iter().map(|(_, process)| process)
    }

    /// The service that tenants connect to.
    #[track_caller]
    pub fn gateway(&self) -> &Process {
        let found = self.running.iter().rfind(|(service, _)| matches!(service, Service::Up | Service::Local));
        &found.expect("a running gateway").1
    }

    /// The address and the subsystem in the first `nvme connect` line.
    #[track_caller]
    pub fn export(&self) -> (Endpoint, Nqn) {
        let gateway = self.gateway();
        let line =
            || gateway.stdout().lines().find(|line| line.starts_with("nvme connect")).map(String::from);
        crate::wait_for("an `nvme connect` line", || line().is_some());
        let line = line().expect("it was just there");
        let after = |flag| line.split(' ').skip_while(|&word| word != flag).nth(1).expect("a whole command");
        let address =
            SocketAddr::new(after("-a").parse().expect("an address"), after("-s").parse().expect("a port"));
        let transport = if after("-t") == "rdma" { Transport::Rdma } else { Transport::Tcp };
        (Endpoint { transport, address }, after("-n").parse().expect("an NQN"))
    }

    /// Connects as that line says.
    #[track_caller]
    pub fn connect(&self) -> Client {
        self.try_connect().expect("the gateway serves its volume")
    }

    /// Repeats a request on new controllers until it is answered, as Linux would. The answer must be no error.
    #[track_caller]
    pub fn persist<T>(&self, mut request: impl FnMut(&Client) -> Result<T, Error>) -> T {
        let mut answer = None;
        crate::wait_for("service to resume", || {
            match self.try_connect().and_then(|client| request(&client)) {
                Ok(value) => answer = Some(value),
                Err(Error::Failed(status)) => panic!("a command has failed: {status}"),
                Err(Error::Refused(status)) => assert!(status.is_retryable(), "{status}"),
                Err(_) => {}
            }
            answer.is_some()
        });
        answer.expect("it was just there")
    }

    /// As [`connect`](Self::connect), for a test that expects a refusal.
    #[track_caller]
    pub fn try_connect(&self) -> Result<Client, Error> {
        let (address, subsystem) = self.export();
        let options = Options {
            io_queues: 2,
            keep_alive_timeout: crate::TIME_LIMIT,
            connect_timeout: crate::TIME_LIMIT,
            ..Options::new(subsystem)
        };
        Client::connect(address, options)
    }

    /// Ends a service with SIGKILL.
    #[track_caller]
    pub fn kill(&mut self, service: Service) {
        let process = self.retire(service);
        process.signal(Signal::SIGKILL);
        process.wait();
    }

    /// Ends a service with SIGTERM, and checks that it exits with status 0 within 10 s.
    #[track_caller]
    pub fn terminate(&mut self, service: Service) {
        self.retire(service).stop_with(Signal::SIGTERM);
    }

    /// Terminates all services, the last one started first, and returns the [log](Self::log).
    #[track_caller]
    pub fn stop(mut self) -> String {
        while let Some(&(service, _)) = self.running.last() {
            self.terminate(service);
        }
        self.log()
    }

    /// What all services have logged, including those that have ended.
    pub fn log(&self) -> String {
        self.ended.iter().chain(self.processes()).map(Process::log).collect()
    }

    #[track_caller]
    fn index(&self, service: Service) -> usize {
        self.running.iter().rposition(|(running, _)| *running == service).expect("the service was started")
    }

    #[track_caller]
    fn retire(&mut self, service: Service) -> &mut Process {
        let (_, process) = self.running.remove(self.index(service));
        self.ended.push_mut(process)
    }
}
