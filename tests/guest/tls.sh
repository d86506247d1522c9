#!/bin/bash
# Linux's own host connects over TLS. The third argument is the directory of an nvme-cli and a tlshd that can.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

PATH=$3:$PATH
export HAZEL_DIR=$dir
friend=nqn.2026-01.test:friend ip=192.0.2.1 secret="a tenant's secret"
modprobe -a tls dummy dh_generic sha512_generic gcm ctr ghash-generic aesni_intel
ip link add d0 type dummy
ip link set d0 up
ip address add $ip/24 dev d0
printf '[authenticate]\nkeyrings=.nvme\n' >/run/tlshd.conf
tlshd -s -c /run/tlshd.conf 2>/run/tlshd.log &

# printed ADDRESS [OPTION...]: the commands that `attach` prints for that address.
printed() { hazelctl attach default --host $friend "${@:2}" | grep -E "^nvme (tls-key|connect .* -a $1 )"; }

# Writes and reads a secret, and leaves all that passed in /run/capture.
capture() {
  local pid
  tcpdump -Z root -i lo --immediate-mode -B 32768 -w /run/capture port 4420 2>/run/tcpdump.log &
  pid=$!
  await grep -q listening /run/tcpdump.log
  dd if=/run/secrets of="$dev" bs=64K oflag=direct status=none
  dd if="$dev" bs=64K count=4 iflag=direct status=none | cmp - /run/secrets
  sleep 1
  kill -TERM $pid
  wait $pid
  (($(stat -c %s /run/capture) > 2 * $(stat -c %s /run/secrets)))
}
yes "$secret" | head -c 256K >/run/secrets || :

step "the printed commands, and discovery"
start up --size 64M --listen $ip:4420 --listen 127.0.0.1:4420
commands=$(printed $ip)
refuse grep -E 'NVMeTLSkey|DHHC' <<<"$commands"
eval "$commands"
await find_volume
verify
capture
refuse grep -qaF "$secret" /run/capture

step "a reset, and a restart"
nvme reset "$ctrl"
crash up
start up
dd if="$dev" of=/dev/null bs=4096 count=1 iflag=direct status=none
disconnect
nvme discover -t tcp -a $ip -s 4420 --hostnqn $friend >/run/discovery.log
grep -q '^treq: *required' /run/discovery.log
grep -q '^sectype: *tls1' /run/discovery.log

step "no TLS, and a wrong key"
nqn=$(hazelctl volume show default --json | jq -r .nqn)
attempt() { nvme connect -t tcp -a $ip -s 4420 -n "$nqn" --hostnqn $friend "$@"; }
refuse attempt
grep -q 'has come without TLS' /run/up.log
refuse attempt --tls --tls-key "$(nvme gen-tls-key --hmac 1)"
grep -q 'TLS has failed' /run/up.log
refuse find_volume

step "a key that was replaced, and the new one on the command line"
hazelctl host allow $friend --new-secrets >/dev/null
refuse attempt --tls
eval "$(printed $ip --print-secrets)"
await find_volume
dd if="$dev" bs=64K count=4 iflag=direct status=none | cmp - /run/secrets
disconnect

step "on loopback it proves itself from a file, and there a capture does find plaintext"
eval "$(printed 127.0.0.1)"
await find_volume
capture
grep -qaF "$secret" /run/capture
disconnect
stop up
refuse grep -E 'NVMeTLSkey|DHHC' /run/up.{log,out}
step passed
