//! Which devices are used, and what is said about the others.

use std::fs;

use doca_stand_in::{Device, Fault};

use super::*;

fn refusal(installation: &Installation) -> Error {
    on_worker(find(installation)).map(|found| found.to_string()).expect_err("no device is fit")
}

#[track_caller]
fn assert_says(error: &Error, absence: bool, words: &[&str]) {
    let text = error.to_string();
    assert!(error.is_absence() == absence && words.iter().all(|word| text.contains(word)), "{text}");
}

#[test]
fn each_release_is_found_and_the_capable_device_chosen() {
    for release in [Release::Oldest, Release::Newest, Release::Unversioned] {
        let found = on_worker(find(&Installation::new(release, &Behaviour::default()))).unwrap();
        assert_eq!(found.to_string(), "DOCA stand-in on 0000:03:00.1, with chained buffers");
    }
}

#[test]
fn missing_and_broken_libraries_are_told_apart() {
    let installation = Installation::new(Release::Newest, &Behaviour::default());
    let [common, aes_gcm] =
        ["common", "aes_gcm"].map(|it| installation.path().join(format!("libdoca_{it}.so.3")));
    let aside = installation.path().join("aside");
    fs::rename(&common, &aside).unwrap();
    assert_says(&refusal(&installation), true, &["DOCA is not installed"]);
    fs::write(&common, "no library").unwrap();
    assert_says(&refusal(&installation), false, &["cannot load", "libdoca_common.so.3"]);
    fs::rename(&aside, &common).unwrap();
    fs::remove_file(&aes_gcm).unwrap();
    assert_says(&refusal(&installation), false, &["cannot load", "libdoca_aes_gcm.so.3"]);
    fs::copy(&common, &aes_gcm).unwrap();
    assert_says(&refusal(&installation), false, &["libdoca_aes_gcm.so.3", "has no doca_aes_gcm_create"]);
}

#[test]
fn what_each_device_lacks_is_named() {
    let installation =
        Installation::new(Release::Newest, &Behaviour { devices: vec![], ..Behaviour::default() });
    assert_says(&refusal(&installation), true, &["no capable device"]);
    let devices = vec![Device::NoAesGcm, Device::ShortTags, Device::TinyBuffers];
    installation.set(&Behaviour { devices, ..Behaviour::default() });
    assert_says(
        &refusal(&installation),
        true,
        &[".0 has no AES-GCM", ".1 has no 128-bit tags", ".2 has no room"],
    );
}

#[test]
fn the_known_answer_test_catches_what_the_cpu_would_cover_up_too() {
    let installation = Installation::new(Release::Newest, &Behaviour::default());
    for (fault, healthy_tasks, words) in [
        (Fault::WrongCiphertext, 0, "wrong ciphertext"),
        (Fault::AcceptsAnyTag, 0, "accepts a wrong tag"),
        (Fault::ChecksShortTag, 0, "end of the tag"),
        (Fault::WritesNothing, 0, "without its output"),
        (Fault::FailsAll, 0, "DOCA_ERROR_"),
        (Fault::RefusesKeys, 0, "doca_aes_gcm_key_create"),
        // It cannot be started again after the first forgery.
        (Fault::Dies, 7, "doca_ctx_start"),
    ] {
        installation.set(&Behaviour { fault: Some(fault), healthy_tasks, ..Behaviour::default() });
        assert_says(&refusal(&installation), false, &["0000:03:00.1 fails the known-answer test", words]);
    }
}

#[test]
fn a_device_is_used_without_the_features_that_do_not_work() {
    for fault in [Fault::BrokenChains, Fault::LittleMemory, Fault::NeverNotifies] {
        let behaviour = Behaviour { fault: Some(fault), latency_micros: 1000, ..Behaviour::default() };
        let report = on_device(&behaviour, async |cipher| {
            mixed_traffic(cipher, 8, false).await;
            cipher.check_device_did_all().unwrap();
        });
        assert!(report.is_some(), "{fault:?}");
    }
}
