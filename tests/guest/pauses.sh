#!/bin/bash
# Linux waits out limits and outages, with the printed commands and with no multipath to retry for it.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tests/guest/load.sh
source "$(dirname "$0")/load.sh"

export HAZEL_DIR=$dir
[[ $(</sys/module/nvme_core/parameters/multipath) == N ]]
state_is() { [[ $(<"/sys/class/nvme/${ctrl#/dev/}/state") == "$1" ]]; }

step "the printed command for a link-local address"
modprobe dummy
ip link add d0 type dummy
ip link set d0 up
ip address add fe80::1/64 dev d0 nodad
# nbd-client looks up no IPv4 address unless the machine has one off loopback.
ip address add 192.0.2.1/24 dev d0
hazelctl init "$dir" --size 256M --listen '[fe80::1%d0]:4420' --allow-any-host --nbd 127.0.0.1:10809
sed -i 's/^patience_seconds = .*/patience_seconds = 4/' "$dir/local.toml"
for service in kbs remote local; do start $service; done
connect local
[[ $(<"/sys/class/nvme/${ctrl#/dev/}/ctrl_loss_tmo") == off ]]

step "a limit that is set while the host is connected"
hazelctl volume limit default --bandwidth 2M
began=$SECONDS writers=()
for n in 0 1 2 3; do
  taskset -c $((n % $(nproc))) dd if=/dev/zero of="$dev" bs=4M seek=$n count=1 oflag=direct status=none &
  writers+=($!)
done
for writer in "${writers[@]}"; do wait "$writer"; done
((SECONDS - began >= 7))

step "a reset under the limit, after which Linux keeps queues deeper than it is advised"
nvme reset "$ctrl"
[[ $(<"/sys/class/nvme/${ctrl#/dev/}/sqsize") == 14 ]]
hazelctl volume limit default --bandwidth 1G
verify
mkfs.ext4 -q "$dev"
disconnect

modprobe nbd
hazelctl volume create raw --size 32M >/dev/null
await grep -q "^nbdinfo .*raw" /run/local.out
nbd-client -N raw -t 2 127.0.0.1 /dev/nbd0
tr '\0' o </dev/zero | head -c 10M >/run/old || :
tr '\0' n </dev/zero | head -c 10M >/run/new || :

# Longer than six tries of 4 s. Meanwhile Linux's NBD client gives up on a backlog, and then
# writes newer data over a connection that has time.
outage() {
  local newer end=$((SECONDS + 28))
  crash remote
  await state_is connecting
  refuse dd if=/run/old of=/dev/nbd0 bs=10M oflag=direct status=none
  nbd-client -N raw -t 600 127.0.0.1 /dev/nbd1
  dd if=/run/new of=/dev/nbd1 bs=10M oflag=direct conv=fsync status=none &
  newer=$!
  sleep $((end > SECONDS ? end - SECONDS : 0))
  state_is connecting
  start remote
  wait "$newer"
}
survive local outage
dd if=/dev/nbd1 bs=10M count=1 iflag=direct status=none | cmp - /run/new

dmesg | grep -v nbd0 >/run/kernel
refuse grep -E 'I/O [Ee]rror|EXT4-fs error' /run/kernel
step passed
