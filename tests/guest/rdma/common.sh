#!/bin/bash
# What the RDMA scripts share.
# shellcheck source=tests/guest/common.sh
source "$(dirname "${BASH_SOURCE[0]}")/../common.sh"
transport=rdma ip=192.0.2.1 tests=$2

# A soft-RoCE device with two addresses, which count as two peers.
add_device() {
  modprobe -a nvme-rdma rdma_rxe rdma_ucm dummy
  ip link add d0 mtu 4200 type dummy
  ip address add "$ip/24" dev d0
  ip address add 198.51.100.1/24 dev d0
  ip link set d0 up
  rdma link add rxe0 type rxe netdev d0
}

# Runs the tests of one module beside this file.
inside() {
  "$tests" --ignored --test-threads=1 "rdma::$1::" >"/run/$1.log" 2>&1
  grep -q '^test result: ok. [1-9]' "/run/$1.log"
}
