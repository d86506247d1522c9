//! Archives on MinIO, which speaks S3.

use std::process::Command;

use hazel_tests::{Deployment, Mode, Process, isolated, repository, run, wait_for};

use super::{after, stamps};
use crate::ctl::{shell, typed};

const ADDRESS: &str = "127.0.0.1:9000";

#[test]
fn an_archive_on_s3_takes_pushes_at_once_and_shows_what_is_missing() {
    let minio = run(&mut Command::new(repository().join("scripts/fetch-s3-server"))).success().stdout;
    isolated(|| {
        let deployment = Deployment::init(&["--size", "20M"]);
        shell(&deployment, "mkdir -p s3/bucket");
        let mut server = Command::new(minio.trim_end());
        server
            .args(["server", "s3", "--address", ADDRESS, "--certs-dir", "certs"])
            .current_dir(deployment.root());
        server.envs([("MINIO_ROOT_USER", "tester"), ("MINIO_ROOT_PASSWORD", "test-secret")]);
        let server = Process::spawn(server.envs([("MINIO_UPDATE", "off"), ("MINIO_BROWSER", "off")]));
        let archive = |line: &str| {
            let mut command = typed(&deployment, &format!("archive {line}"));
            command.env("AWS_ENDPOINT_URL", format!("http://{ADDRESS}"));
            command.envs([("AWS_ACCESS_KEY_ID", "tester"), ("AWS_SECRET_ACCESS_KEY", "test-secret")]);
            command
        };
        let hazel = deployment.start(Mode::Up);
        for stamp in 1..4 {
            hazel.connect().write(0..5120 / stamp, stamp).unwrap();
            run(&mut typed(&deployment, &format!("snapshot create default@{stamp}"))).success();
        }
        wait_for("MinIO", || [server.log(), server.stdout()].concat().contains("API: "));

        run(&mut archive("push default@1 s3://bucket/a/b")).success();
        let push = |it| Process::spawn(&mut archive(&format!("push default@{it} s3://bucket/a/b")));
        [2, 3].map(push).iter_mut().for_each(|push| drop(push.wait().success()));
        run(&mut archive("forget s3://bucket/a/b default@1 --yes")).success();
        run(&mut archive("verify s3://bucket/a/b")).success();
        run(&mut archive("pull s3://bucket/a/b default@3 back")).success();
        assert!(stamps(&deployment, "back") == after(5120, &[(0..5120, 1), (0..2560, 2), (0..1706, 3)]));

        let wrong = run(archive("list s3://bucket/a/b").env("AWS_SECRET_ACCESS_KEY", "a-wrong-secret"));
        assert!(!wrong.failure(1, &["403"]).stderr.contains("a-wrong-secret"));
        run(archive("list s3://bucket/a/b").env_remove("AWS_ACCESS_KEY_ID"))
            .failure(2, &["AWS_ACCESS_KEY_ID"]);
        run(&mut archive("push default@1 s3://absent")).failure(1, &["NoSuchBucket"]);
        shell(&deployment, "rm -r \"$(ls -d s3/bucket/a/b/objects/*/* | head -n 1)\"");
        run(&mut archive("verify s3://bucket/a/b")).failure(3, &["damaged"]);
    });
}
