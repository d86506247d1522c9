//! Serves a 1 GiB namespace from memory, to any host: `ram_target [ADDRESS [IN_CAPSULE_BYTES]]`.

use std::collections::BTreeMap;
use std::error::Error;
use std::net::TcpListener;
use std::sync::Arc;

use hazel_buf::Buf;
use hazel_nvmf::target::{
    Access, BLOCK_SIZE, BlockQueue, BlockService, ControllerHandle, Limits, Namespace, Target,
};
use hazel_nvmf::{Nqn, Status, Uuid};
use hazel_rt::Workers;
use parking_lot::Mutex;

#[derive(Clone, Default)]
struct Ram(Arc<Mutex<BTreeMap<u64, Vec<u8>>>>);

impl BlockService for Ram {
    type Queue = Self;

    fn open_queue(&self, _: &ControllerHandle) -> Result<Self, Status> {
        Ok(self.clone())
    }
}

impl BlockQueue for Ram {
    async fn read(&self, lba: u64, count: u32) -> Result<Buf, Status> {
        let blocks = self.0.lock();
        let mut data = Buf::recycled(count as usize * BLOCK_SIZE);
        for (lba, block) in (lba..).zip(data.chunks_mut(BLOCK_SIZE)) {
            block.copy_from_slice(blocks.get(&lba).map_or(&[0; BLOCK_SIZE], Vec::as_slice));
        }
        Ok(data)
    }

    async fn write(&self, lba: u64, data: Buf, _fua: bool) -> Result<(), Status> {
        self.0.lock().extend((lba..).zip(data.chunks(BLOCK_SIZE).map(Vec::from)));
        Ok(())
    }

    async fn flush(&self) -> Result<(), Status> {
        Ok(())
    }

    async fn deallocate(&self, lba: u64, count: u32) -> Result<(), Status> {
        self.0.lock().extract_if(lba..lba + u64::from(count), |_, _| true).for_each(drop);
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    tracing_subscriber::fmt().with_writer(std::io::stderr).init();
    let mut arguments = std::env::args().skip(1);
    let address = arguments.next().unwrap_or_else(|| "127.0.0.1:4420".into());
    let mut limits = Limits::default();
    if let Some(bytes) = arguments.next() {
        limits.in_capsule_bytes = bytes.parse()?;
    }

    let workers = Workers::start("nvmf", std::thread::available_parallelism()?.get())?;
    let target = Target::new(limits, workers.handles())?;
    let uuid = Uuid::new_v4();
    let subsystem = target.add_subsystem(Nqn::from_uuid(uuid), Access::ANY_HOST)?;
    subsystem.serve_blocks(Namespace { uuid, blocks: 1 << 18, metadata_size: 0 }, Ram::default())?;
    let address = target.listen(TcpListener::bind(address)?)?;
    println!("nvme connect -t tcp -a {} -s {} -n {}", address.ip(), address.port(), subsystem.nqn());
    loop {
        std::thread::park();
    }
}
