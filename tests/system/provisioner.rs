//! What the CSI driver's controller does, through `hazel-client`. The driver itself is tested in a guest.

use hazel_client::{
    Client, Code, Failure, Gateway, Identity, Limits, Provisioner, Publication, Settings, Source, VolumeId,
    WantedVolume,
};
use hazel_nvmf::host::{Error, Options};
use hazel_nvmf::{Nqn, TlsKey};
use hazel_tests::{Deployment, Mode, Port, Service, TIME_LIMIT};
use nix::sys::signal::Signal;
use serde_json::json;

use crate::ctl::{daemon, json, ok};

/// A deployment with the tenant alice, and its gateways' control addresses.
struct Site(Deployment, Vec<Port>);

impl Site {
    fn new() -> Self {
        let control = Port::free();
        let deployment = Deployment::init(&["--size", "4M", "--control", &control.to_string()]);
        ok(&deployment, "tenant create alice --iops 50000");
        Self(deployment, vec![control])
    }

    /// Each call has a client of its own, as after a restart of the driver.
    fn call<T>(&self, call: impl AsyncFnOnce(&mut Provisioner) -> Result<T, Failure>) -> Result<T, Code> {
        let credential = std::fs::read(self.0.root().join("alice.pem")).expect("a credential");
        let work = async {
            let identity = Identity::from_credential("a secret".as_ref(), &credential)?;
            let gateways = self.1.iter().map(|port| Gateway::at(&port.address().into(), &identity)).collect();
            let client = Client::connect(&[self.0.kbs.address().into()], &identity).await?;
            call(&mut Provisioner::new(client, gateways)?).await
        };
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("a runtime");
        runtime.block_on(work).inspect_err(|failure| println!("{failure}")).map_err(|failure| failure.code())
    }

    fn ensure(&self, wanted: &WantedVolume) -> Result<VolumeId, Code> {
        self.call(async |it| Ok(it.ensure_volume(wanted).await?.public_id()))
    }

    fn publish(&self, id: VolumeId, node: u8) -> Result<Publication, Code> {
        self.call(async |it| it.publish(id, &host(node)).await)
    }

    fn unpublish(&self, id: VolumeId, node: u8) -> Result<(), Code> {
        self.call(async |it| it.unpublish(id, Some(&host(node))).await)
    }

    fn names(&self) -> Vec<String> {
        let names = async |it: &mut Provisioner| {
            Ok(it.volumes().chain(it.snapshots()).map(|volume| volume.name.as_str().into()).collect())
        };
        self.call(names).expect("the broker runs")
    }
}

fn host(node: u8) -> Nqn {
    format!("nqn.2026-01.test:node{node}").parse().expect("an NQN")
}

fn wanted(name: &str, mib: u64, source: Option<Source>) -> WantedVolume {
    let (name, settings, limits) = (name.parse().expect("a name"), Settings::default(), Limits::default());
    WantedVolume { name, sizes: mib << 20..=u64::MAX, settings, copies: 1, limits, source }
}

/// Connects over TLS, as a node does.
fn connect(published: &Publication, path: usize, node: u8) -> Result<hazel_tests::Client, Error> {
    let (nqn, portal) = (&published.paths[path].nqn, &published.paths[path].endpoints[0]);
    let tls = Some(TlsKey::of(&published.credentials).psk(&host(node), nqn));
    let options =
        Options { host_nqn: host(node), tls, keep_alive_timeout: TIME_LIMIT, ..Options::new(nqn.clone()) };
    let address: std::net::SocketAddr =
        format!("{}:{}", portal.host, portal.port).parse().expect("an address");
    hazel_tests::Client::connect(address, options)
}

#[test]
fn volumes_snapshots_and_copies_are_made_once_however_often_they_are_asked_for() {
    let site = Site::new();
    let _hazel = site.0.start(Mode::Daemons);
    let limited =
        WantedVolume { limits: Limits { iops: 90_000, bandwidth: 500 << 20 }, ..wanted("data", 4, None) };
    let data = site.ensure(&limited).unwrap();
    assert_eq!((site.ensure(&limited), site.ensure(&wanted("data", 8, None))), (Ok(data), Err(Code::Exists)));
    assert_eq!(
        site.call(async |it| Ok(it.volume(data)?.limits)),
        Ok(Limits { iops: 50_000, bandwidth: 500 << 20 })
    );

    let writer = connect(&site.publish(data, 1).unwrap(), 0, 1).unwrap();
    writer.write(0..8, 1).unwrap();
    let take = |of| site.call(async |it| Ok(it.ensure_snapshot(of, &"first".parse()?).await?.id));
    let snapshot = take(data).unwrap();
    writer.write(0..8, 2).unwrap();
    assert_eq!(take(data), Ok(snapshot));
    let mut copies = Vec::new();
    for (name, source, stamp) in
        [("restored", Source::Snapshot(snapshot), 1), ("cloned", Source::Volume(data), 2)]
    {
        let [copy, again] = [0; 2].map(|_| site.ensure(&wanted(name, 8, Some(source))).unwrap());
        assert_eq!((copy, take(copy)), (again, Err(Code::Exists)));
        let reader = connect(&site.publish(copy, 1).unwrap(), 0, 1).unwrap();
        reader.assert_holds(0..8, stamp);
        reader.write(2040..2048, 3).unwrap();
        copies.push(copy);
    }
    let small = Settings { small_sectors: true, ..Settings::default() };
    assert_eq!(
        site.ensure(&WantedVolume { settings: small, ..wanted("odd", 4, Some(Source::Volume(data))) }),
        Err(Code::Invalid)
    );
    assert_eq!(site.names(), ["data", "restored", "cloned", "data@first"]);
    assert_eq!([16, 8].map(|mib| site.call(async |it| it.grow(data, mib << 20).await)), [Ok(16 << 20); 2]);

    let delete = |id| site.call(async |it| it.delete(id).await);
    assert_eq!(delete(copies[0]), Err(Code::InUse));
    site.unpublish(data, 1).unwrap();
    assert_eq!(delete(data), Err(Code::InUse));
    for _ in 0..2 {
        site.call(async |it| it.delete_snapshot(snapshot).await).unwrap();
        for &id in [data].iter().chain(&copies) {
            site.unpublish(id, 1).and_then(|()| delete(id)).unwrap();
        }
    }
    assert!(site.names().is_empty());
}

#[test]
fn a_node_that_loses_a_volume_is_fenced_off_even_if_it_lives_or_its_gateway_hangs() {
    let mut site = Site::new();
    let (listen, control) = (Port::free(), Port::free());
    ok(
        &site.0,
        &format!("machine enrol second --role local --out second --listen {listen} --control {control}"),
    );
    site.1.push(control);
    let mut hazel = site.0.start(Mode::Daemons);
    let _second = daemon(&site.0, "second", "local");
    let data = site.ensure(&wanted("data", 4, None)).unwrap();

    let first = site.publish(data, 1).unwrap();
    assert_eq!(
        (site.publish(data, 1).unwrap().credentials, first.paths.len()),
        (first.credentials.clone(), 2)
    );
    assert_eq!(site.publish(data, 2).unwrap_err(), Code::InUse);
    let old = connect(&first, 0, 1).unwrap();
    old.write(0..8, 1).unwrap();
    site.unpublish(data, 2).unwrap();
    old.write(0..8, 2).unwrap();
    site.unpublish(data, 1).unwrap();
    assert!(old.write(0..8, 3).is_err());
    let again = site.publish(data, 1).unwrap();
    assert!([0, 1].iter().all(|&path| connect(&first, path, 1).is_err()));

    let old = connect(&again, 0, 1).unwrap();
    old.assert_holds(0..8, 2);
    hazel.process(Service::Local).signal(Signal::SIGSTOP);
    std::thread::scope(|scope| {
        let late = scope.spawn(|| old.write(0..8, 4));
        site.unpublish(data, 1).unwrap();
        let published = site.publish(data, 2).unwrap();
        assert_eq!(Vec::from_iter(published.paths.iter().map(|it| &it.gateway)), ["second"]);
        let new = connect(&published, 0, 2).unwrap();
        new.write(0..4, 5).unwrap();
        hazel.process(Service::Local).signal(Signal::SIGCONT);
        assert!(late.join().unwrap().is_err());
        new.assert_holds(0..4, 5);
        new.assert_holds(4..8, 2);
    });
    assert_eq!(site.call(async |it| it.troubles(data).await), Ok(Vec::new()));
    site.publish(data, 2).unwrap();
    assert_eq!(json(&site.0, "volume show alice/data")["standby"], json!(["local"]));
}
