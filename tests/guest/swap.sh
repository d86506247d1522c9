#!/bin/bash
# Without the right to lock all its memory, Hazel is swapped out as far as it can be, and no plaintext goes with it.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

secret="a tenant's secret" swap=/dev/nvme0n1 group=/sys/fs/cgroup/hazel
mkswap -q $swap
swapon $swap
mount -t cgroup2 none /sys/fs/cgroup
echo +memory >/sys/fs/cgroup/cgroup.subtree_control
mkdir $group
yes "$secret" | head -c 16M >/run/secrets || :

# shellcheck disable=SC2016
bash -c 'echo $$ >"$1/cgroup.procs"; ulimit -l 8192; exec setpriv --bounding-set=-all --inh-caps=-all "${@:2}"' - $group \
  hazelctl up "$dir" --size 32M --nbd unix:/run/nbd >/run/up.out 2>/run/up.log &
pids[up]=$!
await grep -qs ^ready /run/up.out
kib() { awk -v name="$1:" '$1 == name {print $2}' "/proc/${pids[up]}/status"; }

step "plaintext passes both ways, over NVMe and NBD"
connect up
dd if=/run/secrets of="$dev" bs=4M oflag=direct status=none
dd if="$dev" bs=4M count=4 iflag=direct status=none | cmp - /run/secrets
nbdcopy /run/secrets 'nbd+unix:///?socket=/run/nbd'
nbdcopy 'nbd+unix:///?socket=/run/nbd' null:

step "all that can be swapped is"
# The kernel reports that it found less than was asked for.
echo '1G swappiness=200' >$group/memory.reclaim 2>/dev/null || :
echo "locked: $(kib VmLck) KiB, swapped: $(kib VmSwap) KiB"

dd if=$swap of=/run/swapped bs=4M iflag=direct status=none
grep -qaF "$dir" /run/swapped
refuse grep -qaF "$secret" /run/swapped
(($(kib VmLck) > 6000))
disconnect
stop up
step passed
