//! A stand-in for a device that takes time: a FUSE view of a directory, which answers late.
//!
//! Transfers pass in order through a token bucket, as under a cgroup's limit or on a cloud volume. A flush, or a
//! write with FUA, then takes its own time, beside whatever else is under way.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::ffi::OsStr;
use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant, SystemTime};

use fuser::{
    BackgroundSession, BsdFileFlags, Config, Errno, FileAttr, FileHandle, FileType, Filesystem, FopenFlags,
    Generation, INodeNo, InitFlags, KernelConfig, LockOwner, OpenFlags, ReplyAttr, ReplyData, ReplyEmpty,
    ReplyEntry, ReplyOpen, ReplyWrite, Request, TimeOrNow, WriteFlags,
};
use nix::fcntl::OFlag;
use nix::unistd::{getegid, geteuid};
use parking_lot::Mutex;

/// Nothing changes the files but the view, so the kernel may trust what it knows.
const TRUSTED_FOR: Duration = Duration::from_secs(3600);
/// The most unused time that the bucket saves up.
const BURST: Duration = Duration::from_millis(4);
const FIRST_FILE: u64 = 2;

#[derive(Clone, Copy)]
pub(crate) struct Speed {
    pub(crate) bytes_a_second: f64,
    pub(crate) flush: Duration,
}

/// Dropping it unmounts the view.
pub(crate) struct SlowDisk {
    transfers: Arc<AtomicU64>,
    _session: BackgroundSession,
}

impl SlowDisk {
    /// Shows the files of `backing` in the new directory `view`.
    pub(crate) fn mount(backing: &Path, view: &Path, speed: Speed) -> io::Result<Self> {
        let ((answers, due), transfers) = (mpsc::channel(), Arc::<AtomicU64>::default());
        std::thread::spawn(move || answer_when_due(&due));
        let files = Files {
            backing: backing.into(),
            known: Mutex::default(),
            speed,
            busy_until: Mutex::new(Instant::now()),
            answers,
            transfers: transfers.clone(),
        };
        std::fs::create_dir(view)?;
        Ok(Self { transfers, _session: fuser::spawn_mount(files, view, &Config::default())? })
    }

    pub(crate) fn transfers(&self) -> u64 {
        self.transfers.load(Ordering::Relaxed)
    }
}

type Answer = Box<dyn FnOnce() + Send>;

fn answer_when_due(arrivals: &mpsc::Receiver<(Instant, Answer)>) {
    // By default a sleep may end 50 µs late.
    let _ = nix::sys::prctl::set_timerslack(1);
    let (mut order, mut answers) = (BinaryHeap::new(), slab::Slab::<Answer>::new());
    loop {
        let next = order.peek().map(|&Reverse((due, _)): &Reverse<(Instant, usize)>| due);
        let wait = next.map_or(TRUSTED_FOR, |due| due.saturating_duration_since(Instant::now()));
        match arrivals.recv_timeout(wait) {
            Ok((due, answer)) => order.push(Reverse((due, answers.insert(answer)))),
            Err(mpsc::RecvTimeoutError::Timeout) => {
                order.pop().into_iter().for_each(|Reverse((_, key))| answers.remove(key)());
            }
            Err(mpsc::RecvTimeoutError::Disconnected) => return,
        }
    }
}

struct Files {
    backing: PathBuf,
    /// By inode number, from [`FIRST_FILE`].
    known: Mutex<Vec<(PathBuf, Arc<File>)>>,
    speed: Speed,
    busy_until: Mutex<Instant>,
    answers: mpsc::Sender<(Instant, Answer)>,
    transfers: Arc<AtomicU64>,
}

impl Files {
    fn file(&self, inode: INodeNo) -> Option<Arc<File>> {
        let index = usize::try_from(inode.0.checked_sub(FIRST_FILE)?).ok()?;
        self.known.lock().get(index).map(|(_, file)| file.clone())
    }

    fn find(&self, name: &OsStr) -> io::Result<INodeNo> {
        let (path, mut known) = (self.backing.join(name), self.known.lock());
        if !known.iter().any(|(it, _)| *it == path) {
            known.push((path.clone(), Arc::new(File::options().read(true).write(true).open(&path)?)));
        }
        Ok(INodeNo(FIRST_FILE + known.iter().take_while(|(it, _)| *it != path).count() as u64))
    }

    fn attributes(&self, ino: INodeNo) -> FileAttr {
        let size = self.file(ino).and_then(|file| file.metadata().ok()).map(|metadata| metadata.len());
        let (kind, perm) = size.map_or((FileType::Directory, 0o700), |_| (FileType::RegularFile, 0o600));
        let (size, time) = (size.unwrap_or(0), SystemTime::UNIX_EPOCH);
        FileAttr {
            ino,
            size,
            blocks: size / 512,
            atime: time,
            mtime: time,
            ctime: time,
            crtime: time,
            kind,
            perm,
            nlink: 1,
            uid: geteuid().as_raw(),
            gid: getegid().as_raw(),
            rdev: 0,
            blksize: 4096,
            flags: 0,
        }
    }

    /// When a transfer that arrives now is through.
    fn transfer(&self, len: usize) -> Instant {
        self.transfers.fetch_add(1, Ordering::Relaxed);
        let mut busy_until = self.busy_until.lock();
        let (now, cost) = (Instant::now(), Duration::from_secs_f64(len as f64 / self.speed.bytes_a_second));
        *busy_until = (now - BURST).max(*busy_until) + cost;
        now.max(*busy_until)
    }

    fn answer_at(&self, due: Instant, answer: impl FnOnce() + Send + 'static) {
        if due <= Instant::now() { answer() } else { drop(self.answers.send((due, Box::new(answer)))) }
    }
}

impl Filesystem for Files {
    fn init(&mut self, _: &Request, config: &mut KernelConfig) -> io::Result<()> {
        let unsupported = || io::Error::other("the kernel's FUSE cannot keep many requests in flight");
        config.add_capabilities(InitFlags::FUSE_ASYNC_DIO).map_err(|_| unsupported())?;
        config.set_max_background(1024).map(drop).map_err(|_| unsupported())
    }

    fn lookup(&self, _: &Request, _: INodeNo, name: &OsStr, reply: ReplyEntry) {
        match self.find(name) {
            Ok(inode) => reply.entry(&TRUSTED_FOR, &self.attributes(inode), Generation(0)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn getattr(&self, _: &Request, inode: INodeNo, _: Option<FileHandle>, reply: ReplyAttr) {
        reply.attr(&TRUSTED_FOR, &self.attributes(inode));
    }

    fn setattr(
        &self,
        _: &Request,
        inode: INodeNo,
        _mode: Option<u32>,
        _uid: Option<u32>,
        _gid: Option<u32>,
        size: Option<u64>,
        _atime: Option<TimeOrNow>,
        _mtime: Option<TimeOrNow>,
        _ctime: Option<SystemTime>,
        _: Option<FileHandle>,
        _crtime: Option<SystemTime>,
        _chgtime: Option<SystemTime>,
        _bkuptime: Option<SystemTime>,
        _: Option<BsdFileFlags>,
        _kill_suid_gid: bool,
        reply: ReplyAttr,
    ) {
        match size.zip(self.file(inode)).map_or(Ok(()), |(size, file)| file.set_len(size)) {
            Ok(()) => reply.attr(&TRUSTED_FOR, &self.attributes(inode)),
            Err(error) => reply.error(error.into()),
        }
    }

    fn open(&self, _: &Request, _: INodeNo, _: OpenFlags, _kill_suid_gid: bool, reply: ReplyOpen) {
        reply.opened(FileHandle(0), FopenFlags::FOPEN_DIRECT_IO | FopenFlags::FOPEN_PARALLEL_DIRECT_WRITES);
    }

    fn read(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        size: u32,
        _: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyData,
    ) {
        let (due, mut data) = (self.transfer(size as usize), vec![0; size as usize]);
        match self.file(inode).map(|file| file.read_at(&mut data, offset)) {
            Some(Ok(len)) => self.answer_at(due, move || reply.data(&data[..len])),
            _ => reply.error(Errno::EIO),
        }
    }

    fn write(
        &self,
        _: &Request,
        inode: INodeNo,
        _: FileHandle,
        offset: u64,
        data: &[u8],
        _: WriteFlags,
        flags: OpenFlags,
        _: Option<LockOwner>,
        reply: ReplyWrite,
    ) {
        let is_durable = OFlag::from_bits_truncate(flags.0).contains(OFlag::O_DSYNC);
        let due = self.transfer(data.len()) + if is_durable { self.speed.flush } else { Duration::ZERO };
        match (self.file(inode).map(|file| file.write_all_at(data, offset)), u32::try_from(data.len())) {
            (Some(Ok(())), Ok(len)) => self.answer_at(due, move || reply.written(len)),
            _ => reply.error(Errno::EIO),
        }
    }

    fn fsync(&self, _: &Request, _: INodeNo, _: FileHandle, _datasync: bool, reply: ReplyEmpty) {
        self.answer_at(Instant::now() + self.speed.flush, || reply.ok());
    }
}
