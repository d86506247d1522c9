//! Files, through the ring and inline.
#![cfg(test)]

use std::io::ErrorKind;
use std::os::unix::fs::{FileExt, OpenOptionsExt};

use futures_lite::future::poll_once;
use hazel_buf::Buf;
use hazel_rt::fs::{FallocateFlags, File, Mode};
use hazel_rt::{block_on, spawn};

fn in_each_mode(test: impl AsyncFn(Mode)) {
    for mode in [Mode::Ring, Mode::Inline] {
        block_on(test(mode)).unwrap();
    }
}

fn scratch(mode: Mode) -> File {
    File::from_std(tempfile::tempfile().unwrap(), mode)
}

#[test]
fn a_read_fills_only_its_part_and_stops_at_the_end_of_the_file() {
    in_each_mode(async |mode| {
        let file = scratch(mode);
        file.write_at(Buf::copy_from(b"abc").freeze(), 10).await.unwrap();
        file.write_parts_at(&[Buf::copy_from(b"d").freeze(), Buf::copy_from(b"ef").freeze()], 13)
            .await
            .unwrap();
        file.sync_data().await.unwrap();
        let (count, buf) = file.read_at(Buf::copy_from(b"........"), 2..6, 11).await;
        assert_eq!((count.unwrap(), &*buf), (4, &b"..bcde.."[..]));
        let (count, buf) = file.read_at(buf, 0..8, 14).await;
        assert_eq!((count.unwrap(), &buf[..2]), (2, &b"ef"[..]));
        assert_eq!(file.read_at(buf, 0..8, 100).await.0.unwrap(), 0);
    });
}

#[test]
fn a_direct_read_reaches_an_unaligned_end() {
    let named = tempfile::NamedTempFile::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    named.as_file().write_all_at(&[7; 5000], 0).unwrap();
    in_each_mode(async |mode| {
        let direct = std::fs::File::options().read(true).custom_flags(libc::O_DIRECT).open(named.path());
        let (count, buf) =
            File::from_std(direct.unwrap(), mode).read_at(Buf::zeroed(16384), 0..16384, 0).await;
        assert_eq!((count.unwrap(), &buf[..5000]), (5000, &[7; 5000][..]));
    });
}

#[test]
fn fallocate_grows_a_file_and_punches_holes() {
    in_each_mode(async |mode| {
        let file = scratch(mode);
        file.fallocate(FallocateFlags::empty(), 4096, 8192).await.unwrap();
        assert_eq!(file.as_std().metadata().unwrap().len(), 12288);
        file.write_at(Buf::copy_from(&[1; 12288]).freeze(), 0).await.unwrap();
        let punch = FallocateFlags::FALLOC_FL_PUNCH_HOLE | FallocateFlags::FALLOC_FL_KEEP_SIZE;
        file.fallocate(punch, 4096, 4096).await.unwrap();
        let (_, buf) = file.read_at(Buf::zeroed(12288), 0..12288, 0).await;
        assert!(*buf == *[[1; 4096], [0; 4096], [1; 4096]].as_flattened());
    });
}

#[test]
fn failures_are_reported() {
    let named = tempfile::NamedTempFile::new().unwrap();
    in_each_mode(async |mode| {
        let data = Buf::zeroed(8).freeze();
        let read_only = File::from_std(std::fs::File::open(named.path()).unwrap(), mode);
        assert_eq!(read_only.write_at(data.clone(), 0).await.unwrap_err().raw_os_error(), Some(libc::EBADF));
        let file = scratch(mode);
        assert_eq!(file.write_at(data, u64::MAX).await.unwrap_err().kind(), ErrorKind::InvalidInput);
        let (result, _) = file.read_at(Buf::zeroed(8), 0..8, u64::MAX).await;
        assert_eq!(result.unwrap_err().kind(), ErrorKind::InvalidInput);
    });
}

#[test]
fn one_task_can_queue_more_operations_than_the_ring_has_entries() {
    in_each_mode(async |mode| {
        let file = scratch(mode);
        let expected: Vec<_> = (0..5000_u64).flat_map(u64::to_le_bytes).collect();
        let data = Buf::copy_from(&expected).freeze();
        let mut unfinished = Vec::new();
        for at in (0..data.len()).step_by(8) {
            let (file, piece) = (file.clone(), data.slice(at..at + 8));
            let mut write = Box::pin(async move { file.write_at(piece, at as u64).await.unwrap() });
            if poll_once(&mut write).await.is_none() {
                unfinished.push(write);
            }
        }
        // Each write moves to another task, so its waker has to be replaced.
        for task in unfinished.into_iter().map(spawn).collect::<Vec<_>>() {
            task.await;
        }
        let (_, buf) = file.read_at(Buf::zeroed(data.len()), 0..data.len(), 0).await;
        assert!(*buf == *expected);
    });
}

#[test]
fn a_dropped_write_keeps_its_bytes_and_finishes() {
    block_on(async {
        let file = scratch(Mode::Ring);
        assert!(poll_once(file.write_at(Buf::copy_from(b"first").freeze(), 0)).await.is_none());
        let mut buf = Buf::copy_from(b"other");
        while file.as_std().metadata().unwrap().len() < 5 {
            hazel_rt::sleep(std::time::Duration::from_millis(1)).await;
        }
        file.as_std().read_exact_at(&mut buf, 0).unwrap();
        assert_eq!(*buf, *b"first");
    })
    .unwrap();
}

#[test]
fn large_writes_with_work_in_between_reach_the_file_before_the_tick_ends() {
    let file = tempfile::tempfile().unwrap();
    let (queued, data) = (file.try_clone().unwrap(), Buf::zeroed(128 << 10).freeze());
    let pause = || std::thread::sleep(std::time::Duration::from_millis(10));
    let test = async {
        let queued = File::from_std(queued, Mode::Ring);
        let mut writes = [0, 1].map(|index| Box::pin(queued.write_at(data.clone(), index << 20)));
        assert!(poll_once(&mut writes[0]).await.is_none());
        pause();
        assert_eq!(file.metadata().unwrap().len(), 0);
        assert!(poll_once(&mut writes[1]).await.is_none());
        assert!((0..1000).inspect(|_| pause()).any(|_| file.metadata().unwrap().len() > 0));
    };
    block_on(test).unwrap();
}
