#!/bin/bash
# A mounted ext4 under load. This goes after common.sh.
# shellcheck disable=SC2154

# Writes, syncs and deletes files until told to end. A file is listed once it is synced.
load() {
  local n
  # Linux may send a request in the context of its writer, and signals that writer if the gateway has just died.
  trap '' PIPE
  for ((n = 0; ; n++)); do
    [[ ! -e /run/enough ]] || return 0
    dd if=/run/random of="$mnt/$1-$n" bs=64k skip=$((n % 32)) count=$((1 + n % 3)) conv=fsync status=none
    echo "$1-$n $n" >>/run/synced
    dd if=/run/random of="$mnt/$1-unsynced" bs=256k count=1 status=none
  done
}

synced_at_least() { (($(wc -l </run/synced) >= $1)); }
await_progress() { await synced_at_least $(($(wc -l </run/synced) + 4)); }

restart() {
  crash "$1"
  start "$1"
}

# under_load PREFIX COMMAND...: runs each command while files with that prefix are being written, and then checks them.
under_load() {
  local mishap name n first second
  rm -f /run/enough
  mount -o discard "$dev" "$mnt"
  load "$1-a" &
  first=$!
  load "$1-b" &
  second=$!
  for mishap in "${@:2}"; do
    await_progress
    step "$mishap"
    $mishap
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
}

# survive GATEWAY COMMAND...: the same, on a connection of its own.
survive() {
  connect "$1" --reconnect-delay=1
  under_load "$@"
  disconnect
}

head -c 4M /dev/urandom >/run/random
: >/run/synced
