#!/bin/bash
# ext4 under load on two copies and two paths, while a server and then the active gateway are killed for good.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tests/guest/load.sh
source "$(dirname "$0")/load.sh"

export HAZEL_DIR=$dir
paste() { eval "$(hazelctl "$@" | grep -m1 '^nvme connect')"; }
paths_are() { [[ $(sort /sys/class/nvme/*/nvme*c*n1/ana_state | xargs) == "$1" ]]; }

hazelctl init "$dir" --size 16M
for service in kbs remote local; do start $service; done
another far remote 4431
another second local 4430
hazelctl --dir /run/far disk add /run/far/disk.img --name far --size 256M
hazelctl volume create m --size 128M --copies 2 --disks disk0,far

step "Linux sees one disk with two paths"
paste attach m
await find_volume
paste --dir /run/second --credential "$dir/trusted/tenant.pem" attach m --standby
await paths_are "non-optimized optimized"
mkfs.ext4 -q "$dev"
hazelctl audit --json >/run/audit
refuse grep -q taken_over /run/audit

under_load both "crash far" "crash local"
await paths_are "optimized optimized"

step "both come back, the gateway as the standby"
rerun far remote
start local
await paths_are "non-optimized optimized"
await hazelctl status

dmesg >/run/kernel
refuse grep -E 'I/O [Ee]rror|EXT4-fs error' /run/kernel
step passed
