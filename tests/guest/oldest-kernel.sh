#!/bin/bash
# Linux 6.1, the oldest that Hazel runs on, as both the server and the host. The SSD is formatted 4096+64.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

[[ $(uname -r) == 6.1.* ]]
# A crash of one thread would otherwise leave the script waiting.
echo 1 >/proc/sys/kernel/panic_on_oops
echo always >/sys/kernel/mm/transparent_hugepage/enabled

start up --size 128M --disk /dev/nvme0n1
grep -q '^layout: inline' /run/up.out
connect up

step "direct writes that run from one huge page into the next"
head -c 16M /dev/urandom >/run/random
dd if=/run/random of="$dev" bs=8M oflag=direct status=none
dd if="$dev" bs=8M count=2 iflag=direct status=none | cmp - /run/random
fio --name=unaligned --filename="$dev" --direct=1 --rw=write --bs=8M --offset=32M --size=16M --iomem_align=512 \
  --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=/run/fio.log

step "ext4 through the page cache"
mkfs.ext4 -q "$dev"
mount "$dev" "$mnt"
cp /run/random "$mnt"
umount "$mnt"
mount "$dev" "$mnt"
cmp /run/random "$mnt/random"
umount "$mnt"
disconnect

step "what this kernel lacks is said where it is needed"
hazelctl --dir "$dir" attach default --host nqn.2026-01.test:host >/run/attach.log
grep -q '^warning: .*DH-HMAC-CHAP' /run/attach.log
stop up
unprivileged=(setpriv --bounding-set=-sys_admin)
refuse "${unprivileged[@]}" timeout 60 hazelctl up "$dir" &>/run/refusal.log
grep -q CAP_SYS_ADMIN /run/refusal.log
rm -r "$dir"
nvme format /dev/nvme0 --namespace-id=1 --force --lbaf=7
"${unprivileged[@]}" hazelctl init "$dir" --disk /dev/nvme0n1 >/run/init.log
grep -q '^layout: plain.*CAP_SYS_ADMIN' /run/init.log
step passed
