#!/bin/bash
# A mounted ext4 under load, while each service in turn is killed and started again.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tests/guest/load.sh
source "$(dirname "$0")/load.sh"

start up --size 1G
connect up
mkfs.ext4 -q "$dev"
disconnect
survive up "restart up"
stop up

# With leases this short, writes depend on the broker all the time.
sed -i '1a lease_size = 64' "$dir/kbs.toml"
for service in kbs remote local; do start $service; done
survive local "restart remote" "restart kbs" "restart local"

dmesg >/run/kernel
refuse grep -E 'I/O error|EXT4-fs error' /run/kernel
refuse grep ERROR /run/*.log
step passed
