#!/bin/bash
# One host with a path through each of two gateways. The first stands still with a write in its socket.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

export HAZEL_DIR=$dir
put() { head -c 4096 /dev/zero | tr '\0' "$1" | dd of="$dev" bs=4096 iflag=fullblock oflag=direct status=none; }
holds() { [[ $(dd if="$dev" bs=4096 count=1 iflag=direct status=none | tr -s "$1") == "$1" ]]; }
paths_live() { (($(grep -lsx live /sys/class/nvme/*/state | wc -l) == $1)); }
paste() { eval "$(hazelctl "$@" attach default --shared | grep -m1 '^nvme connect')"; }

hazelctl init "$dir" --size 16M
for service in kbs remote local; do start $service; done
another second local 4430
others=$(grep -lsx live /sys/class/nvme/*/state | wc -l) || :

step "two paths, whose controllers have different IDs"
paste
await find_volume
put a
paste --dir /run/second --credential "$dir/trusted/tenant.pem"
await paths_live $((others + 2))

step "the first gateway stands still, and Linux repeats a write on the second"
kill -STOP "${pids[local]}"
put b
refuse paths_live $((others + 2))
put c
kill -CONT "${pids[local]}"
await paths_live $((others + 2))
sleep 3
holds c

dmesg >/run/kernel
refuse grep -E 'I/O [Ee]rror|Duplicate cntlid' /run/kernel
step passed
