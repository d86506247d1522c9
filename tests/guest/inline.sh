#!/bin/bash
# The inline layout on the guest's SSD, which starts as 4096+64 with separate metadata and is then formatted in other ways.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

ssd=/dev/nvme0n1 generic=/dev/ng0n1

ssd_reads() { nvme smart-log /dev/nvme0 | sed -n 's/^host_read_commands[[:space:]]*: //p' | tr -d ,; }
read_sector() { dd if="$dev" of=/run/sector bs=4096 skip="$1" count=1 iflag=direct status=none; }
write_sector() { dd if=/dev/urandom of="$dev" bs=4096 seek="$1" count=1 oflag=direct conv=fsync status=none; }
run_fio() { fio --name=job --filename="$dev" --direct=1 --ioengine=libaio --output=/run/fio.log "$@"; }
# Admin commands give up sooner than a busy emulator may answer.
status() { hazelctl --dir "$dir" status >/run/status.log; }
scrub() { hazelctl --dir "$dir" scrub >/run/scrub.log; }
scrub_finds() { ! scrub && grep -q "$1" /run/scrub.log; }

# restart stop|crash
restart() {
  disconnect
  "$1" up
  start up
  connect up
}

# Ends the deployment, and erases the SSD.
reformat() {
  rm -r "$dir"
  nvme format /dev/nvme0 --namespace-id=1 --force "$@"
}

# A block of the SSD with its metadata, as somebody who owns the disk moves it: block read|write LBA FILE
block() {
  local lengths=(--data-size=4096 --metadata-size=64 --metadata="$3.metadata")
  [[ $interleaved != yes ]] || lengths=(--data-size=4160)
  nvme "$1" "$generic" --start-block="$2" --block-count=0 --data="$3" "${lengths[@]}" >/dev/null
}

# The block that sector 100 of the first volume was last written to, by the journal's first 32 blocks.
newest_block() {
  local lengths=(--data-size=$((32 * 4096)) --metadata-size=$((32 * 64)) --metadata=/run/journal.metadata) address
  [[ $interleaved != yes ]] || lengths=(--data-size=$((32 * 4160)))
  nvme read "$generic" --start-block=512 --block-count=31 --data=/run/journal "${lengths[@]}" >/dev/null
  # A write record of one sector: its kind, volume, sector and count, then the seal and the address.
  address=$(od -An -v -tx1 /run/journal | tr -d ' \n' | grep -Eo '01000100000064000000000100000000.{60}' | tail -n 1)
  echo $((16#${address: -2}${address: -4:2}))
}

# Needs a new deployment.
replayed_sector_is_refused() {
  local lba
  write_sector 100
  write_sector 101
  block read "$(newest_block)" /run/old
  restart stop
  write_sector 100
  lba=$(newest_block)
block read "$lba" /run/new
  refuse cmp -s /run/old /run/new
  restart stop
  block write "$lba" /run/old
  refuse read_sector 100
  grep -q 'sector 100 is refused' /run/up.log
  read_sector 101
  await scrub_finds 'stale *bytes 409600\.\.413696'
  # This shows that the copies are whole, so the old one was refused only for its age.
  block write "$lba" /run/new
  read_sector 100
  : >/run/up.log
}

files_survive_a_kill() {
  mkfs.ext4 -q "$dev"
  mount "$dev" "$mnt"
  cp -r /run/files "$mnt"
  umount "$mnt"
  restart crash
  mount "$dev" "$mnt"
  diff -r /run/files "$mnt/files"
  umount "$mnt"
  e2fsck -fn "$dev"
}

mkdir /run/files
for n in {1..20}; do seq -f "a tenant's secret, line %g" $((n * 100)) >"/run/files/$n"; done

step "a namespace that is mounted, or holds data, is refused"
mkfs.ext4 -q "$ssd"
mount "$ssd" "$mnt"
refuse hazelctl init "$dir" --disk "$generic" 2>/run/refusal.log
grep -q 'mounted, or in use' /run/refusal.log
umount "$mnt"
refuse hazelctl init "$dir" --disk "$generic" 2>/run/refusal.log
grep -q 'already holds data' /run/refusal.log
e2fsck -fn "$ssd"
mkdir -p "$dir"
reformat --lbaf=7

step "separate metadata: a replayed sector"
interleaved=no
start up --size 128M --disk "$ssd"
grep -q '^layout: inline, since the SSD is formatted 4096+64' /run/up.out
connect up
replayed_sector_is_refused

step "a namespace that Hazel uses cannot be taken"
refuse hazelctl init /run/second --disk "$generic" 2>/run/refusal.log
grep -q "it is Hazel's device" /run/refusal.log
refuse mkfs.ext4 -q "$ssd" </dev/null

step "200 random reads of data that was written once"
run_fio --rw=write --bs=128k --iodepth=4 --offset=64M --size=16M --end_fsync=1
restart stop
before=$(ssd_reads)
run_fio --rw=randread --bs=4k --offset=64M --size=16M --number_ios=200
reads=$(($(ssd_reads) - before))
echo "200 reads cost $reads device reads"
((reads >= 200 && reads <= 205))
await status
grep -q 'layout inline, with 2.. fast' /run/status.log

step "fio and ext4"
verify
files_survive_a_kill
await scrub
disconnect
stop up

step "interleaved metadata"
reformat --lbaf=7 --ms=1
interleaved=yes
start up --size 32M --disk "$generic"
grep -q '^layout: inline' /run/up.out
connect up
replayed_sector_is_refused
verify
files_survive_a_kill
disconnect
stop up

step "integrity: zeroes where nothing was written, and after a trim"
reformat --lbaf=7
start up --size 32M --disk "$generic" --protection integrity
connect up
write_sector 2
write_sector 3
blkdiscard --offset=8192 --length=4096 "$dev"
for sector in 1 2; do
  read_sector $sector
  cmp -n 4096 /run/sector /dev/zero
done
read_sector 3
refuse cmp -s -n 4096 /run/sector /dev/zero
verify
disconnect
stop up

# With 8 bytes of metadata in each of the two ways, and with none.
for format in "--lbaf=5" "--lbaf=5 --ms=1" "--lbaf=4"; do
  step "plain, and advice, after $format"
  read -ra options <<<"$format"
  reformat "${options[@]}"
  nvme id-ns "$generic" | grep flbas >/run/format
  start up --size 32M --disk "$generic"
  grep -q '^layout: plain, since the SSD is formatted 4096+[08]\.' /run/up.out
  grep -q 'ERASES EVERYTHING' /run/up.out
  advice=$(grep '^  nvme format' /run/up.out)
  nvme id-ns "$generic" | grep flbas | cmp - /run/format
  connect up
  write_sector 7
  read_sector 7
  disconnect
  stop up
done

step "the advice works"
rm -r "$dir"
eval "$advice --force"
hazelctl init "$dir" --disk "$ssd" --size 32M | grep '^layout: inline'
step passed
