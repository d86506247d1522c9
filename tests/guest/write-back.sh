#!/bin/bash
# Hazel serves the kernel that it runs on, which has nine tenths of its free memory in dirty pages for it.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

mib=$(($(sed -n 's/^MemTotal: *\([0-9]*\).*/\1/p' /proc/meminfo) * 4 / 1024 + 1))

start up --size 768M --disk /dev/nvme0n1
connect up
mkfs.ext4 -q -E lazy_journal_init=1 "$dev"
mount "$dev" "$mnt"
echo 90 >/proc/sys/vm/dirty_ratio
step "writing $mib MiB"
dd if=/dev/zero of="$mnt/large" bs=1M count="$mib" status=none
echo "the end" >>"$mnt/large"
umount "$mnt"
mount "$dev" "$mnt"
[[ $(stat -c %s "$mnt/large") == $(((mib << 20) + 8)) && $(tail -c 8 "$mnt/large") == "the end" ]]
umount "$mnt"
disconnect
stop up

dmesg >/run/kernel
refuse grep -E 'I/O error|Out of memory|blocked for more than' /run/kernel
step passed
