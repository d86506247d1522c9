#!/bin/bash
# A disk that is busy, is being reset or has stalled makes its own requests wait, and no others. The SSD is formatted 4096+64.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

ssd=/dev/nvme0n1 queue=/sys/block/nvme0n1/queue
run_fio() {
  fio --name=job --filename="$dev" --direct=1 --ioengine=libaio --iodepth=32 --rw=randwrite --bsrange=4k-128k --size=8M \
    --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=/run/fio.log "$@"
}
# Linux would hide a few failures by sending those requests again.
nothing_failed() { refuse grep failed /run/up.log; }
finish() {
  disconnect
  stop up
  rm -r "$dir"
}

step "the SSD hangs, and Linux ends the commands that were passed through with a reset"
start up --size 32M --disk "$ssd"
grep -q '^layout: inline' /run/up.out
connect up
echo 1000 >$queue/io_timeout
# Without the bus master bit of its PCI command register, it can fetch no command.
printf '\x03' | dd of=/sys/class/nvme/nvme0/device/config bs=1 seek=4 conv=notrunc status=none
run_fio --size=1M
echo 30000 >$queue/io_timeout
nothing_failed
grep 'SSD is sent again.*errno=4' /run/up.log

step "its queue is short, and is frozen for further resets"
echo 4 >$queue/nr_requests
run_fio &
writer=$! resets=0
while kill -0 $writer 2>/dev/null; do
  if [[ $(tr -d ' ' <"/sys/block/${dev#/dev/}/inflight") != 00 ]]; then
    echo 1 >/sys/class/nvme/nvme0/reset_controller
    resets=$((resets + 1))
  fi
  sleep 0.5
done
wait $writer
echo "$resets resets"
((resets > 0))
nothing_failed
finish

step "a striped device over that queue of four requests"
nvme format /dev/nvme0 --namespace-id=1 --force --lbaf=4
modprobe dm-mod
[[ $(<$queue/nr_requests) == 4 ]]
dmsetup create --noudevsync striped --table "0 262144 striped 2 32 $ssd 0 $ssd 131072"
start up --size 32M --disk /dev/dm-0
connect up
run_fio
nothing_failed
grep 'write is sent again.*errno=11' /run/up.log
finish

step "a stalled disk, and another on the same ring"
"$2" --ignored --exact disks::a_stalled_disk_leaves_kernel_threads_for_the_others

step passed
