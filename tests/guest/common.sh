#!/bin/bash
# What the scripts that run in the guest share. Each gets the directory of Hazel's binaries, and then the test program.
set -Eeuo pipefail
PATH=$1:$PATH:/usr/sbin:/sbin
dir=/run/hazel mnt=/run/mnt transport=tcp
declare -A pids

report() {
  tail -n 30 /run/*.log
  dmesg | tail -n 30
  echo "failed after ${SECONDS}s at $1"
}
trap 'report "${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"' ERR

step() { echo "[${SECONDS}s] $*"; }

# Waits until a command succeeds.
await() {
  local deadline=$((SECONDS + 180))
  until "$@"; do
    ((SECONDS < deadline)) || { echo "timed out waiting for: $*"; return 1; }
    sleep 0.2
  done
}

# Succeeds if a command fails. A plain `!` would not stop the script.
refuse() { if "$@"; then return 1; fi; }

# start up|kbs|remote|local [OPTION...]
start() {
  local service=$1 program=("hazel-$1" --config "$dir/$1.toml")
  [[ $service != up ]] || program=(hazelctl up "$dir")
  : >"/run/$service.out"
  "${program[@]}" "${@:2}" >>"/run/$service.out" 2>>"/run/$service.log" &
  pids[$service]=$!
  await grep -q ^ready "/run/$service.out"
}

# rerun NAME ROLE: starts a service that `another` has enrolled.
rerun() {
  "hazel-$2" --config "/run/$1/$2.toml" >"/run/$1.out" 2>>"/run/$1.log" &
  pids[$1]=$!
  await grep -qs ^ready "/run/$1.out"
}

# another NAME ROLE PORT: enrols one more service, and starts it.
another() {
  hazelctl --dir "$dir" machine enrol "$1" --role "$2" --out "/run/$1" --listen "127.0.0.1:$3"
  rerun "$1" "$2"
}

stop() {
  kill -TERM "${pids[$1]}"
  wait "${pids[$1]}"
}

crash() {
  local status=0
  kill -KILL "${pids[$1]}"
  wait "${pids[$1]}" 2>/dev/null || status=$?
  ((status == 128 + 9))
}

# Sets $ctrl and $dev to the one controller that is connected over $transport, and its disk.
find_volume() {
  local file
  file=$(grep -lsx "$transport" /sys/class/nvme/*/transport) || return 1
  ctrl=/dev/$(basename "$(dirname "$file")")
  dev=${ctrl}n1
  [[ -b $dev ]] && dd if="$dev" of=/dev/null count=0 status=none 2>/dev/null
}

# connect up|local [OPTION...]: pastes the line that the service printed.
connect() {
  await grep -q "^nvme connect -t $transport" "/run/$1.out"
  eval "$(grep -m1 "^nvme connect -t $transport" "/run/$1.out") ${*:2}"
  await find_volume
}

disconnect() {
  nvme disconnect -d "$ctrl"
  await test ! -e "$dev"
}

allocated() { du --block-size=1M "$dir/disk.img" | cut -f1; }
allocated_below() { (($(allocated) < $1)); }
verify() {
  fio --name=verify --filename="$dev" --direct=1 --ioengine=libaio --iodepth=16 --rw=randwrite \
    --bsrange=4k-256k --size=6M --verify=crc32c --verify_fatal=1 --verify_state_save=0 --output=/run/fio.log
}

modprobe -a nvme-tcp ext4
mkdir "$mnt"
