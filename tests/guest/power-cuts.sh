#!/bin/bash
# power-cuts.sh BINARIES TESTS REPLAY-LOG: ext4 on a volume comes through the states that a power cut leaves.
#
# The disk, the anchor and the keys share a file system on dm-log-writes, so that they all go back to one moment.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"
replay=$3 outer=/run/outer dir=/run/outer/hazel rounds=12
modprobe -a loop dm-log-writes
mkdir $outer

step log the writes
truncate -s 160M /run/image /run/writes
devices=("$(losetup --find --show /run/image)" "$(losetup --find --show /run/writes)")
dmsetup create --noudevsync logged --table "0 $((160 * 2048)) log-writes ${devices[*]}"
dmsetup mknodes
mkfs.ext4 -q -E nodiscard /dev/mapper/logged
mount /dev/mapper/logged $outer
start up --size 32M --keys $outer/keys
connect up
mkfs.ext4 -q "$dev"
mount "$dev" "$mnt"
for ((round = 0; round < rounds; round++)); do
  head -c $((20000 + round * 9000)) /dev/urandom | tee "/run/file$round" >"$mnt/file$round"
  head -c 300K /dev/urandom >"$mnt/churn$((round % 3))"
  sync -f "$mnt"
  dmsetup message logged 0 mark $round
done
umount "$mnt"
disconnect
stop up
umount $outer
dmsetup remove --noudevsync logged
losetup -d "${devices[@]}"

for seed in 1 2 3 4 5 6; do
  truncate -s 0 /run/image
  truncate -s 160M /run/image
  synced=$("$replay" /run/writes /run/image $seed)
  step "a power cut after round $synced"
  [[ $synced != dm-log-writes-end ]] || synced=$((rounds - 1))
  mount -o loop /run/image $outer
  start up
  connect up
  mount "$dev" "$mnt"
  for ((round = 0; round <= synced; round++)); do cmp "/run/file$round" "$mnt/file$round"; done
  umount "$mnt"
  e2fsck -fn "$dev"
  hazelctl --dir $dir scrub
  disconnect
  stop up
  umount $outer
done
step passed
