//! `hazelctl` as a person types it, in the directory around a deployment.

use std::net::SocketAddr;
use std::process::Command;

use hazel_control::{Broker, Identity, IdentityConfig};
use hazel_nvmf::Credentials;
use hazel_nvmf::host::{Error, Options};
use hazel_tests::{Client, Deployment, Exit, Port, Process, TIME_LIMIT, command, run};
use serde_json::Value;

/// The options that make a command the first tenant's, on another machine.
pub(crate) const AS_TENANT: &str = "--credential hazel/trusted/tenant.pem";

pub(crate) fn typed(deployment: &Deployment, line: &str) -> Command {
    let mut hazelctl = command("hazelctl");
    hazelctl
        .current_dir(deployment.root())
        .env("HAZEL_DIR", &deployment.dir)
        .env("XDG_STATE_HOME", deployment.state())
        .args(line.split_whitespace());
    hazelctl
}

pub(crate) fn ctl(deployment: &Deployment, line: &str) -> Exit {
    run(&mut typed(deployment, line))
}

#[track_caller]
pub(crate) fn ok(deployment: &Deployment, line: &str) -> String {
    ctl(deployment, line).success().stdout
}

/// What a command prints with `--json`, whatever its exit status.
#[track_caller]
pub(crate) fn json(deployment: &Deployment, line: &str) -> Value {
    let exit = ctl(deployment, &format!("{line} --json"));
    serde_json::from_str(&exit.stdout).unwrap_or_else(|_| panic!("no JSON from {line}: {exit:?}"))
}

/// One field of each entry of a listing.
#[track_caller]
pub(crate) fn column(entries: &Value, field: &str) -> Value {
    entries.as_array().expect("a list").iter().map(|entry| entry[field].clone()).collect()
}

/// The audit records of one kind.
pub(crate) fn events(deployment: &Deployment, event: &str) -> Vec<Value> {
    let records = json(deployment, "audit")["records"].take();
    records.as_array().expect("a list").iter().filter(|record| record["event"] == event).cloned().collect()
}

/// What the first command that `attach --json` printed tells a host.
pub(crate) fn host_options(attached: &Value) -> (SocketAddr, Options) {
    let words: Vec<String> = serde_json::from_value(attached["connect"][0].clone()).expect("a command");
    let after = |flag| words.iter().skip_while(|word| *word != flag).nth(1);
    let [ip, port, nqn] = ["-a", "-s", "-n"].map(|flag| after(flag).expect("a whole command"));
    let mut options = Options::new(nqn.parse().expect("an NQN"));
    (options.io_queues, options.keep_alive_timeout, options.connect_timeout) = (2, TIME_LIMIT, TIME_LIMIT);
    options.host_nqn = after("--hostnqn").map_or(options.host_nqn, |name| name.parse().expect("an NQN"));
    let read = |path: &str| std::fs::read_to_string(path).expect("the file that a command names");
    let entry = after("--config").map(|file| {
        serde_json::from_str::<Value>(&read(file)).expect("JSON")[0]["subsystems"][0]["ports"][0].take()
    });
    let secret = |key| entry.as_ref()?[key].as_str()?.parse().ok();
    let secrets = secret("dhchap_key").zip(secret("dhchap_ctrl_key"));
    options.credentials = secrets.and_then(|(host, controller)| Credentials::new(host, controller).ok());
    if words.iter().any(|word| word == "--tls") {
        options.tls = attached["prepare"][0][4].as_str().map(|file| read(file).parse().expect("a key"));
    }
    (SocketAddr::new(ip.parse().expect("an address"), port.parse().expect("a port")), options)
}

pub(crate) fn connect(attached: &Value) -> Result<Client, Error> {
    let (address, options) = host_options(attached);
    Client::connect(address, options)
}

/// Runs `hazelctl attach` with these arguments, and connects as it says.
#[track_caller]
pub(crate) fn attach(deployment: &Deployment, arguments: &str) -> Client {
    connect(&json(deployment, &format!("attach {arguments}"))).expect("the volume is served")
}

/// Connects to a volume that came attached, and leaves its attachment as it is.
#[track_caller]
pub(crate) fn open(deployment: &Deployment, volume: &str) -> Client {
    let (mut shown, port) = (Value::Null, deployment.listen.address().port().to_string());
    hazel_tests::wait_for("the volume", || {
        shown = json(deployment, &format!("volume show {volume}"));
        shown["state"] == "online"
    });
    connect(&serde_json::json!({"connect": [["-a", "127.0.0.1", "-s", port, "-n", shown["nqn"]]]}))
        .expect("it is served")
}

/// Starts `hazel-ROLE` from the directory of that name beside the deployment.
#[track_caller]
pub(crate) fn daemon(deployment: &Deployment, dir: &str, role: &str) -> Process {
    let config = deployment.root().join(dir).join(format!("{role}.toml"));
    let mut process = Process::spawn(command(&format!("hazel-{role}")).arg("--config").arg(config));
    process.wait_ready();
    process
}

/// Enrols and starts one more service.
#[track_caller]
pub(crate) fn another(deployment: &Deployment, name: &str, role: &str) -> (Process, Port) {
    let port = Port::free();
    ok(deployment, &format!("machine enrol {name} --role {role} --out {name} --listen {port}"));
    (daemon(deployment, name, role), port)
}

#[track_caller]
pub(crate) fn shell(deployment: &Deployment, script: &str) -> String {
    run(Command::new("bash").args(["-ec", script]).current_dir(deployment.root())).success().stdout
}

/// Runs `backup` or `restore` on the file of that name.
#[track_caller]
pub(crate) fn with_passphrase(deployment: &Deployment, line: &str) {
    std::fs::write(deployment.root().join("passphrase"), "a long passphrase").expect("a writable directory");
    ok(deployment, &format!("{line} --passphrase-file passphrase"));
}

/// The broker's own API, in the name of a credential.
pub(crate) fn broker_for(deployment: &Deployment, credential: &str) -> Broker {
    let identity = Identity::load_any(&IdentityConfig::credential(&deployment.root().join(credential)));
    Broker::remote(&[deployment.kbs.address().into()], &identity.expect("a credential")).expect("an address")
}
