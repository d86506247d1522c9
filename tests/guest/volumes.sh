#!/bin/bash
# Three daemons that attest with the kernel's TPM, and what Linux makes of volumes that come, grow and have small sectors.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"
export HAZEL_DIR=$dir
has_size() { (($(blockdev --getsize64 "$dev") == $1)); }
count_of() { hazelctl audit | grep -c " $1 "; }

step "the daemons attest and serve"
hazelctl init "$dir" --size 8M --attestation tpm --listen 127.0.0.1:4420 --listen 127.0.0.1:8009
for service in kbs remote local; do start $service; done
(($(hazelctl status | grep -cE '^(broker|gateway|server) .*: up, tpm$') == 3))
eval "$(hazelctl attach default | grep -m1 '^nvme connect')"
await find_volume
dd if=/dev/urandom of="$dev" bs=4K count=1 oflag=direct status=none

step "a connected host sees a new size"
hazelctl volume resize default --size 1T
await has_size $((1 << 40))

step "SMART counts a refused read"
nvme smart-log "$ctrl" | grep -E '^media_errors\s+: 0$'
# The block that changes last is the data.
cp "$dir/disk.img" /run/before.img
dd if=/dev/urandom of="$dev" bs=4K count=1 oflag=direct status=none
byte=$({ cmp -l /run/before.img "$dir/disk.img" || true; } | awk 'END {print $1 - 1}')
dd if=/run/before.img of="$dir/disk.img" bs=4K skip=$((byte / 4096)) seek=$((byte / 4096)) count=1 conv=notrunc,fsync status=none
refuse dd if="$dev" of=/dev/null bs=4K count=1 iflag=direct status=none
nvme smart-log "$ctrl" | grep -E '^media_errors\s+: 1$'
disconnect

step "a persistent discovery connection hears of a new volume"
udevadm monitor --kernel --property --subsystem-match=nvme >/run/events.log &
monitor=$!
await grep -q '^KERNEL - ' /run/events.log
nvme discover -t tcp -a 127.0.0.1 --persistent >/dev/null
truncate -s 16M /run/gpt.img
printf 'label: gpt\nfirst-lba: 34\nstart=35, size=16384\n' | sfdisk --quiet /run/gpt.img
mkdir /run/files
echo 'in a partition that is not aligned' >/run/files/note
mkfs.ext4 -q -b 1024 -d /run/files -E offset=$((35 * 512)) /run/gpt.img 8M
hazelctl volume import vm /run/gpt.img
await grep -q '^NVME_AEN=0x70f002' /run/events.log
kill $monitor
nvme disconnect-all

step "a GPT image for 512-byte sectors mounts"
eval "$(hazelctl attach vm | grep -m1 '^nvme connect')"
await find_volume
(($(blockdev --getss "$dev") == 512))
await test -b "${dev}p1"
mount "${dev}p1" "$mnt"
cmp /run/files/note "$mnt/note"
cp "$(command -v nvme)" "$mnt"
umount "$mnt"
e2fsck -fn "${dev}p1"
sfdisk --verify "$dev"
disconnect

step "a device that is full takes writes again once it has grown"
modprobe loop
truncate -s 8M /run/small.img
loop=$(losetup --find --show /run/small.img)
hazelctl disk add "$loop" --name small
eval "$(hazelctl volume create tight --size 16M --disks small | grep -m1 '^nvme connect')"
await find_volume
fill() { dd if=/dev/zero of="$dev" bs=1M count=8 oflag=direct status=none 2>/run/fill.log; }
refuse fill
grep -q 'No space left' /run/fill.log
truncate -s 64M /run/small.img
losetup --set-capacity "$loop"
hazelctl disk grow small | grep 'has 64.00 MiB'
fill
disconnect

step "with a PCR changed, no key is released"
released=$(count_of keys_released)
stop local
TPM2TOOLS_TCTI=device:/dev/tpmrm0 tpm2_pcrextend "7:sha256=$(printf 'ab%.0s' {1..32})"
refuse hazel-local --config "$dir/local.toml" 2>/run/changed.log
grep 'PCR 7' /run/changed.log
(($(count_of keys_released) == released))
step passed
