#!/bin/bash
# A mounted ext4 under load, while each service in turn is killed and started again.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

# Writes, syncs and deletes files until told to end. A file is listed once it is synced.
load() {
  local n
  for ((n = 0; ; n++)); do
    [[ ! -e /run/enough ]] || return 0
    dd if=/run/random of="$mnt/$1-$n" bs=64k skip=$((n % 32)) count=$((1 + n % 3)) conv=fsync status=none
    echo "$1-$n $n" >>/run/synced
    dd if=/run/random of="$mnt/$1-unsynced" bs=256k count=1 status=none
  done
}

synced_at_least() { (($(wc -l </run/synced) >= $1)); }
await_progress() { await synced_at_least $(($(wc -l </run/synced) + 4)); }

# survive GATEWAY SERVICE...
survive() {
  local gateway=$1 service name n first second
  connect "$gateway" --reconnect-delay=1
  rm -f /run/enough
  mount -o discard "$dev" "$mnt"
  load "$gateway-a" &
  first=$!
  load "$gateway-b" &
  second=$!
  for service in "${@:2}"; do
    await_progress
    step "killing $service"
    crash "$service"
    start "$service"
  done
  await_progress
  touch /run/enough
  wait "$first"
  wait "$second"
  umount "$mnt"

  e2fsck -fn "$dev"
  mount "$dev" "$mnt"
  while read -r name n; do
    cmp --bytes=$(((1 + n % 3) << 16)) --ignore-initial=$((n % 32 << 16)):0 /run/random "$mnt/$name"
  done </run/synced
  umount "$mnt"
  disconnect
}

head -c 4M /dev/urandom >/run/random
: >/run/synced
start up --size 1G
connect up
mkfs.ext4 -q "$dev"
disconnect
survive up up
stop up

# With leases this short, writes depend on the broker all the time.
sed -i '1a lease_size = 64' "$dir/kbs.toml"
for service in kbs remote local; do start $service; done
survive local remote kbs local

dmesg >/run/kernel
refuse grep -E 'I/O error|EXT4-fs error' /run/kernel
refuse grep ERROR /run/*.log
step passed
