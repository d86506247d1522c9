#!/bin/bash
# Linux's own RDMA host and tools, against `hazelctl up` and then the three daemons with RDMA on both hops.
# shellcheck source=tests/guest/rdma/common.sh
source "$(dirname "$0")/common.sh"
# shellcheck source=tests/guest/load.sh
source "$(dirname "$0")/../load.sh"
far=203.0.113.2

# says MESSAGE COMMAND...: the command must fail with this message.
says() {
  refuse "${@:2}" 2>/run/refusal.log
  grep -qF "$1" /run/refusal.log
}
listed() { nvme discover -t "$1" -a "$2" -s 4420 | awk '/^(trtype|traddr):/ {print $2}' | xargs; }

ext4_and_fstrim() {
  local full
  mkfs.ext4 -qF "$dev"
  mount "$dev" "$mnt"
  cp -r /run/files "$mnt"
  dd if=/dev/zero of="$mnt/large" bs=1M count=20 conv=fsync status=none
  full=$(allocated)
  rm "$mnt/large"
  sync -f "$mnt"
  fstrim "$mnt"
  umount "$mnt"
  await allocated_below $((full - 8))
  e2fsck -fn "$dev"
  mount "$dev" "$mnt"
  diff -r /run/files "$mnt/files"
  umount "$mnt"
  refuse grep -qF "tenant's secret" "$dir/disk.img"
}

outages() { grep -c 'waiting for the server' /run/local.log || :; }
outages_above() { (($(outages) > $1)); }
# Two more devices with a switch between them, so that whoever dials $far does so over a wire.
add_wire() {
  local n other
  modprobe -a veth bridge
  ip link add switch up type bridge
  # Linux would otherwise deliver to its own addresses directly.
  ip rule add pref 20 lookup local
  ip rule del pref 0
  for n in 1 2; do
    other=203.0.113.$((3 - n))
    ip link add "v$n" address "02:00:00:00:00:0$n" mtu 4200 type veth peer name "p$n" mtu 4200
    ip link set "p$n" master switch up
    ip address add "203.0.113.$n/32" dev "v$n"
    ip link set "v$n" up
    echo 1 >"/proc/sys/net/ipv4/conf/v$n/accept_local"
    ip route add "$other" dev "v$n" src "203.0.113.$n" table 100
    # The connection manager checks the way back by its interface alone.
    ip rule add pref 10 oif "v$n" to "$other" lookup 100
    ip neighbour add "$other" lladdr "02:00:00:00:00:0$((3 - n))" dev "v$n"
    rdma link add "rxe$n" type rxe netdev "v$n"
  done
  ip rule add pref 10 iif lo lookup 100
}
# Not a device's own interface: once that has been down, soft-RoCE makes no more connections, even for the kernel.
flap_link() {
  local before
  before=$(outages)
  ip link set switch down
  await outages_above "$before"
  await refuse grep -qx live "/sys/class/nvme/${ctrl#/dev/}/state"
  ip link set switch up
}

mkdir /run/files
for n in {1..20}; do seq -f "a tenant's secret, line %g" $((n * 100)) >"/run/files/$n"; done

step "addresses that cannot be used"
says "RDMA has no TLS" hazelctl up "$dir" --listen "rdma://$ip:4420"
says "this machine has no RDMA device" hazelctl up "$dir" --allow-plaintext --listen "rdma://$ip:4420"
hazelctl init "$dir" --size 256M --allow-any-host --listen "rdma://$far:4420" --remote-listen "rdma://$far:4421"
says "this machine has no RDMA device" hazel-remote --config "$dir/remote.toml"
says "this machine has no RDMA device" hazel-local --config "$dir/local.toml"
add_device
says "no RDMA device has this address" hazelctl up "$dir" --allow-plaintext --listen rdma://192.0.2.99:4420
says "RDMA has no loopback address" hazelctl up "$dir" --allow-plaintext --listen rdma://127.0.0.1:4420

step "discovery and access, on a wildcard beside TCP"
friend=nqn.2026-01.test:friend
start up --listen rdma://0.0.0.0:4420 --listen "$ip:4420" --listen 127.0.0.1:4420 --allow-plaintext --allow-host $friend
nqn=$(sed -n "s/^nvme connect -t rdma -a $ip -s 4420 .* -n //p" /run/up.out)
[[ -z $(listed rdma "$ip") && $(listed tcp 127.0.0.1) == "tcp 127.0.0.1" ]]
refuse nvme connect -t rdma -a "$ip" -s 4420 -n "$nqn"
grep -q 'is not allowed' /run/up.log
mkdir -p /etc/nvme
echo $friend >/etc/nvme/hostnqn
[[ $(listed rdma "$ip") == "rdma $ip tcp $ip" ]]
[[ $(listed tcp 127.0.0.1) == "rdma $ip tcp $ip tcp 127.0.0.1" ]]

step "DH-HMAC-CHAP, fio, a reset, ext4 and fstrim"
modprobe -a dh_generic sha512_generic
options=$(hazelctl --dir "$dir" host allow $friend | grep -m1 '^--hostnqn')
refuse nvme connect -t rdma -a "$ip" -s 4420 -n "$nqn"
connect up "$options"
verify
disconnect
hazelctl --dir "$dir" host forget $friend
nvme connect-all -t rdma -a "$ip" -s 4420
await find_volume
verify
nvme reset "$ctrl"
ext4_and_fstrim
stop up
disconnect

step "the same with three daemons"
add_wire
for service in kbs remote local; do start $service; done
connect local
verify
ext4_and_fstrim
disconnect
survive local "restart remote" flap_link
for service in local remote kbs; do stop $service; done

dmesg >/run/kernel
refuse grep -E 'I/O error|EXT4-fs error|WARNING' /run/kernel
refuse grep ERROR /run/*.log
step passed
