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
hazelctl init "$dir" --size 256M --listen '[fe80::1%d0]:4420' --allow-any-host
sed -i 's/^patience_seconds = .*/patience_seconds = 2/' "$dir/local.toml"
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

# Longer than six tries of 2 s, with 2 s between them.
outage() {
  crash remote
  await state_is connecting
  sleep 26
  state_is connecting
  start remote
}
survive local outage

dmesg >/run/kernel
refuse grep -E 'I/O [Ee]rror|EXT4-fs error' /run/kernel
step passed
