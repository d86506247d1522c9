//! Hazel's host against the kernel's own target, `nvmet-rdma`.

use hazel_nvmf::host::{Controller, Options};
use hazel_nvmf::{Nqn, Transport};
use hazel_tests::SECTOR;

use super::{IPS, endpoint, options, pattern, run, write_and_read_back};

#[test]
#[ignore = "it runs in the guest"]
fn the_kernels_target_is_discovered_written_and_read() {
    let (target, nqn) = (endpoint(IPS[0], 4430), "nqn.2026-01.test:kernel".parse::<Nqn>().unwrap());
    run(async {
        let discovery = Controller::connect(target, options(Options::discovery().subsystem)).await.unwrap();
        let [entry] = &discovery.discover().await.unwrap()[..] else { panic!("not one subsystem") };
        assert_eq!(
            (&entry.subsystem, entry.transport, entry.address),
            (&nqn, Transport::Rdma, target.address)
        );

        for (seed, memory_windows) in [(1, true), (2, false)] {
            let options = Options { memory_windows, queue_depth: 16, ..options(nqn.clone()) };
            let controller = Controller::connect(target, options).await.unwrap();
            let queue = controller.ticket().open(1).await.unwrap();
            let blocks = write_and_read_back(&queue, seed).await;
            assert!(std::fs::read("/run/kernel.img").unwrap().starts_with(&pattern(seed, 0, blocks, SECTOR)));

            queue.deallocate(0, 2).await.unwrap();
            assert!(*queue.read(0, 2).await.unwrap() == [0; 2 * SECTOR]);
            assert!(queue.read(queue.namespace().blocks, 1).await.is_err());
            queue.read(0, 1).await.unwrap();
            controller.shutdown().await.unwrap();
        }
    });
}
