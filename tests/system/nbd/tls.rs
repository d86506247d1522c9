//! NBD over TLS, with certificates from OpenSSL and the GnuTLS of libnbd and QEMU.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use hazel_tests::{Deployment, Mode, Service, isolated, run};

use super::{MIB, tool, uri};

fn openssl(dir: &Path, arguments: &str) {
    run(Command::new("openssl").current_dir(dir).args(arguments.split(' '))).success();
}

const NEW_CERTIFICATE: &str = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -noenc";

/// A directory with an authority of its own, and that one's certificates for a server and a client.
fn certificates(root: &Path, name: &str) -> PathBuf {
    let dir = root.join(name);
    fs::create_dir(&dir).expect("a new directory");
    let usage = "-addext keyUsage=keyCertSign,cRLSign";
    openssl(&dir, &format!("{NEW_CERTIFICATE} -subj /CN={name} {usage} -keyout ca-key.pem -out ca-cert.pem"));
    for role in ["server", "client"] {
        openssl(
            &dir,
            &format!(
                "{NEW_CERTIFICATE} -subj /CN={role} -CA ca-cert.pem -CAkey ca-key.pem -keyout {role}-key.pem \
                 -out {role}-cert.pem -addext basicConstraints=CA:FALSE -addext subjectAltName=IP:127.0.0.1"
            ),
        );
    }
    dir
}

fn with_tls() -> (Deployment, PathBuf) {
    let deployment = Deployment::planned();
    let dir = certificates(deployment.root(), "own");
    let options = ["--size", "48M", "--nbd", "0.0.0.0:10809", "--nbd-tls", &dir.display().to_string()];
    deployment.try_init(&options).success();
    (deployment, dir)
}

/// Runs a program in a client's directory, which a URI then calls `.`.
fn from(dir: &Path, program: &str, arguments: &[&str]) -> hazel_tests::Exit {
    run(Command::new(program).current_dir(dir).args(arguments))
}

#[test]
fn libnbd_and_qemu_move_data_over_tls_off_loopback() {
    isolated(|| {
        let (deployment, dir) = with_tls();
        for mode in Mode::ALL {
            let mut image = vec![0; usize::try_from(48 * MIB).unwrap()];
            fastrand::fill(&mut image);
            fs::write(dir.join("image"), &image).unwrap();
            let hazel = deployment.start(mode);
            let uri = uri(&hazel).replace("CLIENT_DIR", ".");
            assert!(from(&dir, "nbdinfo", &[&uri]).success().stdout.contains("with TLS"));
            from(&dir, "nbdcopy", &["--connections=4", "--request-size=33554432", "image", &uri]).success();
            from(&dir, "nbdcopy", &["--request-size=4096", &uri, "copy"]).success();
            assert!(fs::read(dir.join("copy")).unwrap() == image);
            let compare = "compare --object tls-creds-x509,id=tls,endpoint=client,dir=. --image-opts \
                           driver=file,filename=image driver=nbd,host=127.0.0.1,port=10809,tls-creds=tls";
            from(&dir, "qemu-img", &compare.split(' ').collect::<Vec<_>>()).success();
            let log = hazel.stop();
            assert!(!log.contains("closed an NBD connection"), "{log}");
        }
    });
}

#[test]
fn a_client_without_a_good_certificate_is_refused() {
    isolated(|| {
        let (deployment, dir) = with_tls();
        let mut hazel = deployment.start(Mode::Up);
        let uri = uri(&hazel).replace("CLIENT_DIR", ".");
        tool("qemu-img", &["info", "nbd://127.0.0.1/"]).failure(1, &["TLS negotiation required"]);
        tool("nbdinfo", &["nbd://127.0.0.1/"]).failure(1, &["server replied with error"]);
        tool("nbdinfo", &["--list", "nbd://127.0.0.1/"]).failure(1, &[]);

        // It trusts the server, and has a certificate from an authority of the same name.
        fs::create_dir(deployment.root().join("elsewhere")).unwrap();
        let stranger = certificates(&deployment.root().join("elsewhere"), "own");
        fs::copy(dir.join("ca-cert.pem"), stranger.join("ca-cert.pem")).unwrap();
        from(&stranger, "nbdinfo", &[&uri]).failure(1, &[]);
        hazel.gateway().wait_log(&["TLS failed", "invalid peer certificate"]);
        ["client-cert.pem", "client-key.pem"]
            .iter()
            .for_each(|it| fs::remove_file(stranger.join(it)).unwrap());
        from(&stranger, "nbdinfo", &[&uri]).failure(1, &[]);
        hazel.gateway().wait_log(&["TLS failed", "no certificates"]);
        from(&dir, "nbdinfo", &[&uri]).success();

        let settings = "[ca]\ndefault_ca=own\n[own]\ndatabase=index\ncrlnumber=number\ndefault_md=sha256\n";
        [("settings", settings), ("index", ""), ("number", "01")]
            .iter()
            .for_each(|(name, text)| fs::write(dir.join(name), text).unwrap());
        let authority = "ca -config settings -cert ca-cert.pem -keyfile ca-key.pem";
        openssl(&dir, &format!("{authority} -revoke client-cert.pem"));
        openssl(&dir, &format!("{authority} -gencrl -crldays 1 -out ca-crl.pem"));
        hazel.process(Service::Up).signal(nix::sys::signal::SIGHUP);
        hazel.gateway().wait_log(&["gateway has reloaded"]);
        from(&dir, "nbdinfo", &[&uri]).failure(1, &[]);
        hazel.gateway().wait_log(&["TLS failed", "Revoked"]);
        hazel.stop();
        let hazel = deployment.start(Mode::Up);
        from(&dir, "nbdinfo", &[&uri]).failure(1, &[]);
        hazel.gateway().wait_log(&["TLS failed", "Revoked"]);
    });
}

#[test]
fn unusable_certificates_stop_the_start_by_name() {
    isolated(|| {
        let (deployment, dir) = with_tls();
        let refused = |words: &[&str]| run(&mut deployment.command(Service::Up)).failure(2, words);
        fs::copy(dir.join("client-key.pem"), dir.join("server-key.pem")).unwrap();
        refused(&["server-key.pem"]);
        fs::write(dir.join("server-cert.pem"), "").unwrap();
        refused(&["server-cert.pem", "holds no certificate"]);
        std::os::unix::fs::symlink("gone", dir.join("ca-crl.pem")).unwrap();
        refused(&["ca-crl.pem", "cannot read"]);
        Deployment::planned().try_init(&["--nbd-tls", "."]).failure(2, &["needs --nbd"]);
    });
}
