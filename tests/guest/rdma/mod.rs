//! NVMe/RDMA on soft-RoCE. The tests in the modules here need the device, so `guards.sh` runs them in the guest.

mod exposure;
mod kernel;
mod leaks;
mod link;
mod target;

use std::path::Path;
use std::process::Command;

use futures_util::future::join_all;
use hazel_buf::Buf;
use hazel_nvmf::host::{IoQueue, Options};
use hazel_nvmf::{Endpoint, Nqn, Payload, Transport, opcode};
use hazel_tests::{SECTOR, TIME_LIMIT};

use crate::passes;

/// The two addresses of the guest's device.
const IPS: [[u8; 4]; 2] = [[192, 0, 2, 1], [198, 51, 100, 1]];

#[test]
fn stock_tools_work_on_both_hops_and_outages_are_pauses() {
    passes("rdma/stock-tools.sh", "2G", 1, "");
}

#[test]
fn the_host_keeps_to_the_standard_and_the_guards_hold() {
    passes("rdma/guards.sh", "2G", 1, "");
}

fn endpoint(ip: [u8; 4], port: u16) -> Endpoint {
    Endpoint { transport: Transport::Rdma, address: (ip, port).into() }
}

fn options(subsystem: Nqn) -> Options {
    Options { keep_alive_timeout: TIME_LIMIT, connect_timeout: TIME_LIMIT, ..Options::new(subsystem) }
}

fn run<T>(test: impl Future<Output = T>) -> T {
    hazel_rt::block_on(async { hazel_rt::timeout(4 * TIME_LIMIT, test).await })
        .expect("io_uring works")
        .expect("the test ends")
}

/// How many objects of a kind, such as `qp`, the kernel holds for a process.
fn objects(kind: &str, pid: u32) -> usize {
    let listing = hazel_tests::run(Command::new("rdma").args(["resource", "show", kind])).success();
    // Each belongs to the thread that made it.
    let threads = listing.stdout.lines().filter_map(|line| line.split_once(" pid ")?.1.split(' ').next());
    threads.filter(|thread| Path::new(&format!("/proc/{pid}/task/{thread}")).exists()).count()
}

/// Bytes that differ from block to block, and with `seed`.
fn pattern(seed: u8, lba: u64, blocks: u32, block_len: usize) -> Vec<u8> {
    let block = |lba: u64| (lba << 8 | u64::from(seed)).to_le_bytes().repeat(block_len / 8);
    (lba..lba + u64::from(blocks)).map(block).collect::<Vec<_>>().concat()
}

/// Writes more commands at once than the queue is deep, of every way to move data, and reads them back. Returns
/// how many blocks that filled with the pattern.
async fn write_and_read_back(queue: &IoQueue, seed: u8) -> u32 {
    let (namespace, mut end) = (*queue.namespace(), 0);
    let sizes = [namespace.transfer_blocks, 32, 17].into_iter().chain([1, 2, 3].repeat(20));
    let extents: Vec<_> = sizes.map(|count| (u64::from(end), count, end += count)).collect();
    let data = |lba, count| pattern(seed, lba, count, SECTOR);
    let metadata = |lba, count| pattern(!seed, lba, count, namespace.metadata_size);
    let write = async |&(lba, count, ())| {
        let (data, metadata) = (Buf::copy_from(&data(lba, count)), Buf::copy_from(&metadata(lba, count)));
        queue.write(lba, Payload { data, metadata }, false).await.expect("a write");
    };
    let read = async |&(lba, count, ())| {
        let command = hazel_nvmf::Command::new(opcode::READ, namespace.id).with_blocks(lba, count);
        let completion = queue.submit(command, Payload::default(), count as usize * SECTOR).await;
        let payload = completion.and_then(|completion| completion.into_success()).expect("a read").payload;
        assert!(
            *payload.data == data(lba, count) && *payload.metadata == metadata(lba, count),
            "block {lba}"
        );
    };
    join_all(extents.iter().map(write)).await;
    queue.flush().await.expect("a flush");
    join_all(extents.iter().map(read)).await;
    end
}
