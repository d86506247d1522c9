#!/bin/bash
# Block devices change their names, shrink and take discards, and a file system freezes. No healthy volume notices.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

export HAZEL_DIR=$dir
nbd=nbd://127.0.0.1:10809
io() { timeout 120 qemu-io -f raw -d unmap -c "$2" "$nbd/$1" >/run/io.log; }
discarded() { awk '{ print $14 }' "/sys/block/$1/stat"; }
is_healthy() { hazelctl status >/run/status.log 2>&1; }
is_silent() { ! is_healthy && grep -q "does not answer" /run/status.log; }
modprobe loop
truncate -s 64M /run/{a,b,fs}.img

step "a device is recorded by its stable name"
losetup /dev/loop0 /run/a.img
losetup /dev/loop1 /run/b.img
mkdir -p /dev/disk/by-id
ln -s ../../loop1 /dev/disk/by-id/wwn-b
hazelctl init $dir --size 8M --disk /dev/loop0 --nbd 127.0.0.1:10809
hazelctl disk add /dev/loop1 --name b
[[ $(readlink $dir/trusted/disks/*.disk) == /dev/disk/by-id/wwn-b ]]
hazelctl volume create other --size 32M --disks b
start up
io default 'write -P 1 0 1M'
io other 'write -P 2 0 2M'

step "a trim is a discard, once it has emptied regions"
io other 'write -P 2 2M 30M'
before=$(discarded loop1)
has_discarded() { (($(discarded loop1) >= before + 16 * 2048)); }
io other 'discard 1M 31M'
await has_discarded
stop up

step "both devices have other names, and one name is now a stranger's"
losetup -d /dev/loop0 /dev/loop1
losetup /dev/loop0 /run/fs.img
losetup /dev/loop2 /run/b.img
losetup /dev/loop3 /run/a.img
start up
await is_healthy
io default 'read -P 1 0 1M'
io other 'read -P 2 0 1M'

step "a device shrinks to nothing for a moment"
cp /run/a.img /run/whole.img
truncate -s 0 /run/a.img
losetup -c /dev/loop3
io default 'read -P 1 0 1M' &
reader=$!
await grep -q 'it has shrunk' /run/up.log
io other 'read -P 2 0 1M'
cp /run/whole.img /run/a.img
losetup -c /dev/loop3
wait $reader
await is_healthy
refuse grep -q 'refusing\|damaged' /run/up.log

step "a file system freezes while its disk is in use"
mkfs.ext4 -q /dev/loop0
mount /dev/loop0 $mnt
hazelctl disk add $mnt/c.img --name c --size 8M
hazelctl volume create frozen --size 64M --disks c
io frozen 'write -P 3 0 4k'
fsfreeze -f $mnt
# Enough connections to reach every worker, with both overwrites and writes that grow the file.
writers=()
for offset in 0 4k 8k 12k 60M 61M; do
  io frozen "write -P 3 $offset 4k" &
  writers+=($!)
done
await is_silent
for _ in 1 2 3 4; do io other 'write -P 2 0 4k'; done
fsfreeze -u $mnt
for writer in "${writers[@]}"; do wait "$writer"; done

step "and at the start"
crash up
fsfreeze -f $mnt
start up
io other 'read -P 2 0 1M'
refuse is_healthy
fsfreeze -u $mnt
await is_healthy
io frozen 'read -P 3 60M 4k'
stop up

step passed
