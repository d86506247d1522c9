#!/bin/bash
# Hazel's own RDMA host and verbs, against the kernel's target, hazel-remote and each other.
# shellcheck source=tests/guest/rdma/common.sh
source "$(dirname "$0")/common.sh"
add_device

step "exposed memory"
inside exposure
step "Hazel's target"
inside target

step "the kernel's target"
modprobe nvmet-rdma
truncate -s 16M /run/kernel.img
subsystem=/sys/kernel/config/nvmet/subsystems/nqn.2026-01.test:kernel port=/sys/kernel/config/nvmet/ports/1
mkdir -p $subsystem/namespaces/1 $port
echo 1 >$subsystem/attr_allow_any_host
echo 1 >$subsystem/namespaces/1/buffered_io
echo -n /run/kernel.img >$subsystem/namespaces/1/device_path
echo 1 >$subsystem/namespaces/1/enable
echo rdma >$port/addr_trtype
echo ipv4 >$port/addr_adrfam
echo "$ip" >$port/addr_traddr
echo 4430 >$port/addr_trsvcid
ln -s $subsystem $port/subsystems
inside kernel
rm $port/subsystems/*

step "the link's MAC"
hazelctl init "$dir" --keys /run/keys --size 16M --listen "rdma://$ip:4420" --allow-any-host \
  --remote-listen rdma://0.0.0.0:4421 --remote-advertise "rdma://$ip:4421"
start up
VOLUME=$(sed -n 's/^nvme connect .*:uuid://p' /run/up.out)
stop up
start kbs
start remote
DEVICE=$(hazelctl --dir "$dir" disk list --json | sed -n 's/.*"id": "\(.*\)",/\1/p') REMOTE_PID=${pids[remote]}
KEYS=$(echo /run/keys/*)
export VOLUME DEVICE REMOTE_PID KEYS
inside link
[[ $(grep -c 'its MAC is wrong' /run/remote.log) == 4 && $(grep -c 'it is a replay' /run/remote.log) == 1 ]]

step "1,000 connects and disconnects"
inside leaks
stop remote

dmesg >/run/kernel
refuse grep WARNING /run/kernel
refuse grep ERROR /run/remote.log
step passed
