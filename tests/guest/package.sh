#!/bin/bash
# An operator's path from the package to a mounted volume, and what the units do when things go wrong.
package=$3 readme=$(dirname "$0")/../../README.md
# Only the installed programs may be found.
set -- /usr/bin "$2"
# shellcheck source=tests/guest/rdma/common.sh
source "$(dirname "$0")/rdma/common.sh"

shopt -s extglob
daemons=(hazel-kbs hazel-remote hazel-local)
volume=hazel-volume@web-data.service dev=/dev/hazel/web-data by_hand=/run/by\ hand

report() {
  tail -n 30 /run/*.log
  systemctl list-jobs
  journalctl --no-pager --output short-monotonic --lines 40
  journalctl --no-pager --output short-monotonic --lines 15 --unit 'hazel-volume@*'
  echo "failed after ${SECONDS}s at $1"
}

# The machine's own database would take half a minute to read each time. So dpkg knows of no dependency.
dpkg() { command dpkg --admindir /run/dpkg --force-depends,unsafe-io "$@" 2>/run/dpkg.log; }
property() { systemctl show --value --property "$1" "$2"; }
is_healthy() { hazelctl status &>/run/status.log; }
has_size() { (($(blockdev --getsize64 "$dev") == $1)); }
has_new_process() { [[ $(property MainPID "$1") != @(0|"$2") ]] && systemctl --quiet is-active "$1"; }
listener() { ss --no-header --listening --tcp --extended src 127.0.0.1:4420 | grep -o 'ino:[0-9]*'; }
all_is_hazels() { find "$HAZEL_DIR"{,-keys} ! -user hazel -o ! -perm -u+r | refuse grep .; }

# Frequent polls would take the one CPU from what they wait for.
await_idly() { await or_pause "$@"; }
or_pause() { "$@" || { sleep 1; return 1; }; }

# drop_in UNIT LINE
drop_in() {
  mkdir -p "/etc/systemd/system/$1.service.d"
  printf '[Service]\n%s\n' "$2" >>"/etc/systemd/system/$1.service.d/override.conf"
}

# write_more DIRECTORY
write_more() {
  mountpoint -q "$1"
  local file=$1/$SRANDOM
  dd if=/dev/urandom of="$file" bs=256K count=1 conv=fsync status=none
  md5sum "$file" >>/run/sums
}

data_is_intact() {
  local sum file
  while read -r sum file; do
    [[ $(dd if="$file" iflag=direct bs=256K status=none | md5sum) == "$sum  -" ]]
  done </run/sums
}

# A file system that lost its disk while mounted would need its journal replayed.
comes_back_clean() {
  await_idly mountpoint -q /srv
  data_is_intact
  dmesg >/run/kernel
  refuse grep -E 'I/O error|EXT4-fs error|recovery complete' /run/kernel
}

mkdir /run/dpkg

step install
# The rule that the manual suggests for a device.
echo 'KERNEL=="nvme0n1|ng0n1", OWNER="hazel"' >/etc/udev/rules.d/70-hazel-disks.rules
dpkg --install "$package"
zgrep -q doctor /usr/share/man/man1/hazelctl.1.gz
zgrep -q config /usr/share/man/man8/hazel-{kbs,local,remote}.8.gz
grep -q 'alert:' /usr/share/hazel/alerts.yml
# shellcheck source=/dev/null
(source /usr/share/bash-completion/completions/hazelctl && complete -p hazelctl)

# fails_with UNIT STATUS: tries one start.
fails_with() {
  systemctl --no-block start "$1"
  await_idly has_exited_with "$@"
  systemctl stop "$1"
}
has_exited_with() { [[ $(property ExecMainStatus "$1") == "$2" ]]; }

step the unit makes no deployment
fails_with hazel 2
find /var/lib/hazel -mindepth 1 | refuse grep .

step the modules behind DeviceAllow= are loaded first
refuse grep infiniband_verbs /proc/devices
echo "listen = ['rdma://$ip:4420']" >/var/lib/hazel/local.toml
fails_with hazel-local 2
grep infiniband_verbs /proc/devices
[[ -c /dev/infiniband/rdma_cm ]]
rm /var/lib/hazel/local.toml
add_device

step follow the README
# shellcheck disable=SC2016
sed -n '/^```bash$/,/^```$/{/^```/!p}' "$readme" >/run/readme
bash -ex /run/readme
export HAZEL_DIR=/var/lib/hazel

step mount it as the manual says
grep -o '/dev/hazel/data /srv .*' /usr/share/doc/hazel/docs/deploying.md >/etc/fstab
mount /srv
write_more /srv

step the monthly scrub comes with the gateway
systemctl --quiet is-active hazel-scrub.timer
systemctl start hazel-scrub.service
hazelctl volume show data | grep 'last scrubbed'

step schedules come with it too
hazelctl schedule set data --every 1d
has_snapshot() { hazelctl snapshot list | grep -q '^data@auto-'; }
await has_snapshot
hazelctl schedule clear data

step root adds a disk and makes a backup
udevadm trigger --settle /dev/nvme0n1 /dev/ng0n1 /dev/tpmrm0
hazelctl disk add /dev/nvme0n1 --name ssd >/run/disk.log
grep -q '^layout: inline' /run/disk.log
hazelctl backup /run/backup --passphrase-file <(echo a passphrase for the test)
all_is_hazels

step doctor judges as the owner
chown root $HAZEL_DIR/trusted/local.key
refuse hazelctl doctor >/run/doctor.log
[[ $(grep -c ^FAILED /run/doctor.log) == 1 ]]
grep -q "chown -R hazel $HAZEL_DIR/trusted/local.key" /run/doctor.log
chown hazel $HAZEL_DIR/trusted/local.key

step an upgrade is a pause, in which the port stays open
pid=$(property MainPID hazel) socket=$(listener)
/run/dpkg/info/hazel.postinst configure 0.0.1
await_idly has_new_process hazel "$pid"
write_more /srv
[[ $(listener) == "$socket" ]]

step stopping unmounts first
systemctl --no-reload disable --now hazel
refuse grep -F /dev/nvme /proc/mounts
refuse test -e /dev/hazel/data
hazelctl volume create while-stopped --size 1G >/run/create.log
nqn=$(grep -o 'nqn\..*' /run/create.log)
all_is_hazels

step root serves it once, and an earlier release has left its own files
dir=$HAZEL_DIR
# Root keeps its own access, which this file's owner lacks.
chmod 0 $HAZEL_DIR/disk.img
start up
stop up
chmod 600 $HAZEL_DIR/disk.img
all_is_hazels
chown -R root $HAZEL_DIR/trusted/kbs/leases

step start the daemons, with the store key as a credential
install -Dm600 $HAZEL_DIR-keys/*/store.key /etc/credstore/hazel-store
rm $HAZEL_DIR-keys/*/store.key
sed -i 's|^file = ".*/store.key"|credential = "store"|' $HAZEL_DIR/kbs.toml
sed -i "/^allow_plaintext/d; s|^listen = .*|listen = ['127.0.0.1:4420', '127.0.0.1:8009', 'rdma://$ip:4420']\nallow_plaintext = true|" \
  $HAZEL_DIR/local.toml
for unit in hazel hazel-kbs; do drop_in $unit LoadCredential=store:/etc/credstore/hazel-store; done
# The sandbox must let the broker open the TPM.
drop_in hazel-kbs 'ExecStartPre=/bin/sh -c ": <>/dev/tpmrm0"'
drop_in hazel-kbs WatchdogSec=10
systemctl enable --now "${daemons[@]}"
comes_back_clean
await_idly is_healthy

step they are sandboxed, and answer discovery
pid=$(property MainPID hazel-local)
[[ $(stat -c %U "/proc/$pid") == hazel ]]
grep -Eq '^Max core file size +0 +0 ' "/proc/$pid/limits"
grep -Eq '^Max locked memory +unlimited ' "/proc/$pid/limits"
grep -Eq '^Seccomp:\s+2' "/proc/$pid/status"
nvme discover -t tcp -a 127.0.0.1 | grep -cF "$nqn"
nvme discover -t rdma -a "$ip" -s 4420 | grep -c 'Discovery Log'

step create and connect a volume
hazelctl volume create web-data --size 256M --disks ssd
systemctl start $volume
[[ $(cat "/sys/block/$(basename "$(realpath $dev)")"/device/nvme*/ctrl_loss_tmo) == off ]]
mkfs.ext4 -q $dev
mkdir "$by_hand"
mount $dev "$by_hand"
write_more "$by_hand"

step a volume with an odd name gets its own settings
odd='-a\x20b\x2fc'
hazelctl volume create --size 8M -- '-a b/c'
echo 'HAZEL_HOST_NQN="nqn.2026-01.test:odd"' >"/etc/hazel/volumes/$odd.env"
systemctl start "hazel-volume@$odd.service"
[[ $(cat "/sys/block/$(basename "$(realpath "/dev/hazel/$odd")")"/device/nvme*/hostnqn) == nqn.2026-01.test:odd ]]

step grow it
hazelctl volume resize web-data --size 512M
await has_size $((512 << 20))
resize2fs $dev
(($(findmnt --bytes --noheadings --output SIZE "$by_hand") > 400 << 20))

mounted_at=$(property ActiveEnterTimestampMonotonic /srv)
((mounted_at > 0))
socket=$(listener)
for unit in "${daemons[@]}"; do
  step kill "$unit"
  [[ $(property NRestarts "$unit") == 0 ]]
  pid=$(property MainPID "$unit")
  kill -KILL "$pid"
  write_more "$by_hand"
  await_idly has_new_process "$unit" "$pid"
  await_idly is_healthy
  data_is_intact
done
[[ $(property ActiveEnterTimestampMonotonic /srv) == "$mounted_at" && $(listener) == "$socket" ]]

step the watchdog ends a daemon that hangs, and a connection that is dropped is made again
pid=$(property MainPID hazel-kbs)
kill -STOP "$pid"
umount /srv
nvme disconnect --nqn "$(cat "/sys/block/$(basename "$(realpath /dev/hazel/data)")/device/subsysnqn")"
await_idly has_new_process hazel-kbs "$pid"
comes_back_clean

step stopping the daemons unmounts first
# This stands in for the record of another volume, which goes just as it is about to be read.
ln -s gone /run/hazel-volumes/0
systemctl stop "${daemons[@]}"
refuse grep -F /dev/nvme /proc/mounts
refuse test -e $dev

step a sandboxed service may ask for an attestation report
# This machine has no such firmware, so a directory stands in for a request in configfs-tsm, and never answers.
request=/sys/kernel/config/tsm/report/hazel
mount -t tmpfs -o mode=755 tmpfs /sys/kernel/config
cp $HAZEL_DIR/kbs.toml /run/kbs.toml
# asks PROVIDER SETTING...
asks() {
  rm -rf $request
  mkdir -p $request
  echo "$1" >$request/provider
  echo 0 >$request/generation
  touch $request/{in,out,aux}blob
  chmod 444 $request/*
  chmod 200 $request/inblob
  printf '%s\n' '[identity.attestation]' "${@:2}" >>$HAZEL_DIR/kbs.toml
  systemctl --no-block start hazel-kbs
  await_idly test -s $request/inblob
  systemctl stop hazel-kbs
  [[ $(stat -c %s $request/inblob) == 64 ]]
  cp /run/kbs.toml $HAZEL_DIR/kbs.toml
}
asks sev_guest 'kind = "sev-snp"'
jq -n '$ARGS.positional | map({(.): ""}) | add' --args {pck_crl,tcb_info,qe_identity}{,_issuer_chain} root_ca_crl \
  {tcb_info,qe_identity}_signature >/etc/hazel/collateral.json
asks tdx_guest 'kind = "tdx"' 'collateral = "/etc/hazel/collateral.json"'
umount /sys/kernel/config

step exit 3 is not restarted
# A server exits only when it has refused all its disks.
blkdiscard --force /dev/nvme0n1
dd if=/dev/zero of=$HAZEL_DIR/disk.img bs=1M count=1 conv=notrunc status=none
refuse systemctl start hazel
[[ $(property ExecMainStatus hazel) == 3 && $(property SubState hazel) == failed ]]

step purging keeps the data
find $HAZEL_DIR{,-keys} -type f -printf '%p %s %T@\n' >/run/kept
dpkg --purge hazel
refuse test -e /usr/bin/hazelctl
find $HAZEL_DIR{,-keys} -type f -printf '%p %s %T@\n' | cmp /run/kept
step passed
