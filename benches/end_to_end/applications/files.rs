//! Stand-ins for IO500 and MLPerf Storage, which no package has: fio jobs with their patterns, on far less data.

use super::{FileSystem, Rates};

/// Each process has a file of its own, and makes large transfers.
const IOR_EASY: &str = "--name=ior-easy --numjobs=4 --size=48M --bs=2M";
/// The processes take turns in one file, with records that are not aligned. The size is where the first one's last record
/// ends: with more, fio would write the file anew before it reads.
const IOR_HARD: &str = "--name=ior-hard --filename=ior-hard --numjobs=4 --bs=47008 --offset_increment=47008 \
                        --size=112678176 --number_ios=600 --fallocate=none";
/// Empty files, in a directory for each process.
const MDTEST_EASY: &str = "--name=mdtest --filename_format=easy/$jobnum/$filenum --numjobs=4 --nrfiles=4000 \
                           --filesize=4k --bs=4k --openfiles=1 --create_on_open=1 --fallocate=none";
/// Files of 3,901 bytes, all in one directory.
const MDTEST_HARD: &str = "--name=mdtest --filename_format=hard/$jobnum.$filenum --numjobs=4 --nrfiles=1000 \
                           --filesize=3901 --bs=3901 --openfiles=1 --create_on_open=1 --fallocate=none \
                           --file_service_type=sequential";
/// Both models' files have about this size. Two leave room for the other jobs in a volume of 1 GiB.
const SAMPLES: &str = "--name=samples --numjobs=2 --size=137M";

fn fio(job: &str, options: &str) -> String {
    format!("fio --thread {job} {options}")
}

fn rates<const N: usize>(file_system: &FileSystem, jobs: [(&str, String); N]) -> Rates {
    jobs.map(|(name, line)| (name.into(), 1.0 / file_system.time(&line))).into()
}

/// Its twelve phases, in its order.
pub(super) fn io500(file_system: &FileSystem) -> Rates {
    file_system.time("mkdir -p hard easy/0 easy/1 easy/2 easy/3");
    let jobs = [
        ("ior-easy-write", fio(IOR_EASY, "--rw=write")),
        ("mdtest-easy-write", fio(MDTEST_EASY, "--ioengine=filecreate")),
        ("ior-hard-write", fio(IOR_HARD, "--rw=write:141024")),
        ("mdtest-hard-write", fio(MDTEST_HARD, "--rw=write")),
        ("find", "find . -name *01* -size 3901c -printf .".into()),
        ("ior-easy-read", fio(IOR_EASY, "--rw=read")),
        ("mdtest-easy-stat", "find easy -size +0 -printf .".into()),
        ("ior-hard-read", fio(IOR_HARD, "--rw=read:141024")),
        ("mdtest-hard-stat", "find hard -size +0 -printf .".into()),
        ("mdtest-easy-delete", "rm -r easy".into()),
        ("mdtest-hard-read", fio(MDTEST_HARD, "--rw=read")),
        ("mdtest-hard-delete", "rm -r hard".into()),
    ];
    let rates = rates(file_system, jobs);
    file_system.time("find . -name ior-* -delete");
    rates
}

pub(super) fn write_samples(file_system: &FileSystem) {
    file_system.time(&fio(SAMPLES, "--rw=write --bs=4M --direct=1 --create_serialize=1"));
}

/// ResNet-50 streams the records of each file through a small buffer. 3D U-Net reads each file whole.
pub(super) fn mlperf(file_system: &FileSystem) -> Rates {
    let jobs = [
        ("ResNet-50", fio(SAMPLES, "--rw=read --bs=256k")),
        ("3D U-Net", fio(SAMPLES, "--rw=read --bs=137M")),
    ];
    rates(file_system, jobs)
}
