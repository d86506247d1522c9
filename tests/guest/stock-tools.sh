#!/bin/bash
# Linux's own host and tools, against `hazelctl up` and then the three daemons.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

smart() { nvme smart-log "$ctrl" | sed -n "s/^$1[[:space:]]*: \([0-9]*\).*/\1/p"; }
read_sector() { dd if="$dev" of=/run/sector bs=4096 skip="$1" count=1 iflag=direct status=none; }
write_sector() { dd if=/dev/urandom of="$dev" bs=4096 seek="$1" count=1 oflag=direct conv=fsync status=none; }

step "discovery and identification"
start up --size 256M
nqn=$(sed -n 's/^nvme connect .* -n //p' /run/up.out)
nvme discover -t tcp -a 127.0.0.1 -s 4420 >/run/discover.log
grep -q "subnqn: *$nqn" /run/discover.log
nvme connect-all -t tcp -a 127.0.0.1 -s 4420
await find_volume
nvme id-ctrl "$ctrl" >/run/id.log
grep -q "^subnqn *: $nqn" /run/id.log
[[ $(blockdev --getsize64 --getss "$dev" | xargs) == "$((256 << 20)) 4096" ]]
[[ $(<"/sys/block/${dev#/dev/}/uuid") == "${nqn##*:}" ]]

step "the name and the usage in nvme list"
lists() { nvme list --output-format json | grep -q "$1"; }
lists '"ModelNumber": *"Hazel default"'
await lists '"UsedBytes": *0,'
dd if=/dev/urandom of="$dev" bs=1M count=3 oflag=direct status=none
await lists "\"UsedBytes\": *$((3 << 20)),"

step "fio, reset and smart-log"
verify
nvme reset "$ctrl"
verify
(($(smart host_write_commands) > 0 && $(smart media_errors) == 0))
disconnect

step "the pasted line, ext4 and fstrim"
connect up
mkfs.ext4 -q "$dev"
mount "$dev" "$mnt"
mkdir /run/files
for n in {1..20}; do seq -f "a tenant's secret, line %g" $((n * 100)) >"/run/files/$n"; done
cp -r /run/files "$mnt"
dd if=/dev/zero of="$mnt/large" bs=1M count=24 conv=fsync status=none
full=$(allocated)
rm "$mnt/large"
sync -f "$mnt"
fstrim "$mnt"
umount "$mnt"
await allocated_below $((full - 16))
e2fsck -fn "$dev"
disconnect
stop up
refuse grep -qF "tenant's secret" "$dir/disk.img"

step "the files after a restart as three daemons, with digests"
for service in kbs remote local; do start $service; done
connect local --hdr-digest --data-digest
mount "$dev" "$mnt"
diff -r /run/files "$mnt/files"
umount "$mnt"
e2fsck -fn "$dev"
verify
disconnect
for service in local remote kbs; do stop $service; done

step "a replayed sector"
rm -r "$dir"
start up --size 1M
connect up
write_sector 100
write_sector 101
cp "$dir/disk.img" /run/old.img
write_sector 100
dd if=/run/old.img of="$dir/disk.img" bs=1M conv=notrunc status=none
refuse read_sector 100
read_sector 101
grep -q 'sector 100 is refused' /run/up.log
(($(smart media_errors) > 0))
disconnect

step "a rolled-back disk"
stop up
cp /run/old.img "$dir/disk.img"
status=0
hazelctl up "$dir" 2>/run/refusal.log || status=$?
((status == 3))
grep -q 'rolled back' /run/refusal.log

step "a block device as the disk"
rm -r "$dir"
ssd=/dev/nvme0n1
mkfs.ext4 -q "$ssd"
refuse hazelctl init "$dir" --disk "$ssd" 2>/run/refusal.log
grep -q 'already holds data' /run/refusal.log
e2fsck -fn "$ssd"
blkdiscard --force "$ssd"
start up --size 128M --disk "$ssd"
connect up
mkfs.ext4 -q "$dev"
mount "$dev" "$mnt"
cp -r /run/files "$mnt"
umount "$mnt"
disconnect
crash up
start up
connect up
mount "$dev" "$mnt"
diff -r /run/files "$mnt/files"
umount "$mnt"
disconnect
stop up
step passed
