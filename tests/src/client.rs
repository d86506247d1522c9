//! A tenant. It lives on a thread of its own, so its keep-alives go on while a test waits for something else.

use std::fmt::Debug;
use std::ops::Range;
use std::rc::Rc;
use std::sync::mpsc;
use std::thread::{self, JoinHandle};

use hazel_buf::Buf;
use hazel_nvmf::host::{Controller, Error, IoQueue, Options};
use hazel_nvmf::{Endpoint, Status};
use tokio::sync::mpsc::{UnboundedSender, unbounded_channel};

use crate::TIME_LIMIT;

/// Bytes in a sector.
pub const SECTOR: usize = 4096;
/// Text that every written sector has 128 times, to be looked for where no plaintext may be.
pub const MARKER: &[u8; 16] = b"tenant's secret!";
/// Sectors in one command.
const TRANSFER: u64 = 32;

/// Stands for the content of a sector: zeroes for 0, and otherwise the marker, the address and this number.
pub type Stamp = u64;

fn content(sector: u64, stamp: Stamp) -> Vec<u8> {
    match stamp {
        0 => vec![0; SECTOR],
        _ => [&MARKER[..], &sector.to_le_bytes(), &stamp.to_le_bytes()].concat().repeat(SECTOR / 32),
    }
}

/// What a sector's data stands for. It panics if no stamp does.
pub fn stamp_of(sector: u64, data: &[u8]) -> Stamp {
    let stamp = Stamp::from_le_bytes(*data.last_chunk().expect("a whole sector"));
    assert!(data == content(sector, stamp), "nobody wrote this to sector {sector}: {:02x?}", &data[..32]);
    stamp
}

fn count(sectors: &Range<u64>) -> u32 {
    u32::try_from(sectors.end - sectors.start).expect("a range that fits a command")
}

fn transfers(sectors: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = sectors.end;
    std::iter::successors(Some(sectors.start), |first| Some(first + TRANSFER))
        .take_while(move |&first| first < end)
        .map(move |first| first..end.min(first + TRANSFER))
}

/// The status that a command or a Connect was refused with.
#[track_caller]
pub fn refusal<T: Debug>(outcome: Result<T, Error>) -> Status {
    match outcome {
        Err(Error::Failed(status) | Error::Refused(status)) => status,
        other => panic!("expected a refusal, got {other:?}"),
    }
}

/// A controller and its queues, as the client's thread sees them.
pub struct Connection {
    /// For admin commands.
    pub controller: Controller,
    queues: Vec<IoQueue>,
}

impl Connection {
    async fn open(address: Endpoint, options: Options) -> Result<Self, Error> {
        let (controller, mut queues) = (Controller::connect(address, options).await?, Vec::new());
        for id in 1..=controller.info().io_queues {
            queues.push(controller.ticket().open(id).await?);
        }
        Ok(Self { controller, queues })
    }

    /// Any one of the I/O queues.
    pub fn queue(&self) -> &IoQueue {
        &self.queues[fastrand::usize(..self.queues.len())]
    }

    /// Writes the content for `stamp`, in as many commands as it takes.
    pub async fn write(&self, sectors: Range<u64>, stamp: Stamp, fua: bool) -> Result<(), Error> {
        for part in transfers(sectors) {
            let data = part.clone().map(|sector| content(sector, stamp)).collect::<Vec<_>>().concat();
            self.queue().write(part.start, Buf::copy_from(&data), fua).await?;
        }
        Ok(())
    }

    /// Reads each sector's stamp. Content that is torn, moved or made up is a panic.
    pub async fn read(&self, sectors: Range<u64>) -> Result<Vec<Stamp>, Error> {
        let mut stamps = Vec::new();
        for part in transfers(sectors) {
            let data = self.queue().read(part.start, count(&part)).await?;
            stamps.extend(part.zip(data.chunks(SECTOR)).map(|(sector, data)| stamp_of(sector, data)));
        }
        Ok(stamps)
    }

    /// Deallocates.
    pub async fn trim(&self, sectors: Range<u64>) -> Result<(), Error> {
        self.queue().deallocate(sectors.start, count(&sectors)).await
    }

    /// Sends a Write Zeroes.
    pub async fn write_zeroes(&self, sectors: Range<u64>) -> Result<(), Error> {
        self.queue().write_zeroes(sectors.start, count(&sectors), false).await
    }
}

type Job = Box<dyn FnOnce(Rc<Connection>) + Send>;

/// A connected host with blocking calls. Dropping it closes its sockets, and flushes nothing.
#[derive(Debug)]
pub struct Client {
    jobs: Option<UnboundedSender<Job>>,
    thread: Option<JoinHandle<()>>,
}

impl Client {
    /// Connects a controller and all its queues.
    pub fn connect(address: impl Into<Endpoint>, options: Options) -> Result<Self, Error> {
        let address = address.into();
        let ((jobs, mut inbox), (report, connected)) = (unbounded_channel::<Job>(), mpsc::channel());
        let thread = thread::spawn(move || {
            let serve = async {
                let opened = Connection::open(address, options).await.map(Rc::new);
                let _ = report.send(opened.clone().map(drop));
                while let (Ok(connection), Some(job)) = (&opened, inbox.recv().await) {
                    job(connection.clone());
                }
            };
            hazel_rt::block_on(serve).expect("io_uring works");
        });
        let client = Self { jobs: Some(jobs), thread: Some(thread) };
        connected.recv().expect("the client's thread runs").map(|()| client)
    }

    /// Starts `job` on the client's thread. The result is a function that waits for its outcome.
    pub fn spawn<T: Send + 'static, F: AsyncFnOnce(&Connection) -> T + Send + 'static>(
        &self,
        job: F,
    ) -> impl FnOnce() -> T + use<T, F> {
        let (report, outcome) = mpsc::channel();
        let start = move |connection: Rc<Connection>| {
            hazel_rt::spawn(async move { drop(report.send(job(&connection).await)) }).detach();
        };
        let sent = self.jobs.as_ref().is_some_and(|jobs| jobs.send(Box::new(start)).is_ok());
        assert!(sent, "the client's thread has panicked");
        move || outcome.recv_timeout(TIME_LIMIT).expect("the client neither hangs nor panics")
    }

    /// Runs `job` on the client's thread.
    pub fn run<T: Send + 'static>(&self, job: impl AsyncFnOnce(&Connection) -> T + Send + 'static) -> T {
        self.spawn(job)()
    }

    /// As [`Connection::write`], without FUA.
    pub fn write(&self, sectors: Range<u64>, stamp: Stamp) -> Result<(), Error> {
        self.run(async move |connection| connection.write(sectors, stamp, false).await)
    }

    /// As [`Connection::read`].
    pub fn read(&self, sectors: Range<u64>) -> Result<Vec<Stamp>, Error> {
        self.run(async |connection| connection.read(sectors).await)
    }

    /// Checks that all of `sectors` can be read, and hold `stamp`.
    #[track_caller]
    pub fn assert_holds(&self, sectors: Range<u64>, stamp: Stamp) {
        let stamps = self.read(sectors.clone()).expect("the sectors can be read");
        let wrong = sectors.zip(stamps).find(|&(_, found)| found != stamp);
        assert_eq!(wrong, None, "this sector should hold stamp {stamp}");
    }

    /// Deallocates.
    pub fn trim(&self, sectors: Range<u64>) -> Result<(), Error> {
        self.run(async |connection| connection.trim(sectors).await)
    }

    /// Flushes.
    pub fn flush(&self) -> Result<(), Error> {
        self.run(async |connection| connection.queue().flush().await)
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        self.jobs = None;
        let panicked = self.thread.take().is_some_and(|thread| thread.join().is_err());
        assert!(!panicked || thread::panicking(), "the client's thread has panicked");
    }
}
