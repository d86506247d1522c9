#!/bin/bash
# Linux's own host proves its name with DH-HMAC-CHAP, and has Hazel prove itself.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

friend=nqn.2026-01.test:friend
export HAZEL_DIR=$dir
# The kernel would load these on demand, but finds no modprobe in this guest's first file system.
modprobe -a dh_generic sha512_generic

allow() { hazelctl host allow $friend "$@" | grep '^--hostnqn'; }
attempt() { eval "$(grep -m1 '^nvme connect' "/run/$service.out") $*"; }
read_sector() { dd if="$dev" of=/run/sector bs=4096 count=1 iflag=direct status=none; }
kernel_said() { (($(dmesg | grep -c "$2") >= $1)); }

step "the printed options, in both directions"
service=up
start up --size 64M
refuse grep DHHC <<<"$(allow)"
connect up "$(allow)"
options=$(allow --print-secrets)
read -r _ _ _ _ _ secret _ ctrl_secret <<<"$options"
kernel_said 1 'qid 0: authenticated with hash hmac(sha512) dhgroup ffdhe2048'
kernel_said 1 'qid 0: controller authenticated'
verify

step "a reset, and proving itself again while connected"
nvme reset "$ctrl"
await kernel_said 2 'qid 0: controller authenticated'
echo "$secret" >"/sys/class/nvme/${ctrl#/dev/}/dhchap_secret"
await kernel_said 3 'qid 0: controller authenticated'
verify
disconnect
refuse grep WARN.*refused /run/up.log

step "the printed options beside a connection under another host name"
hazelctl volume create second --size 8M >/run/second.out
eval "$(grep -m1 '^nvme connect' /run/second.out)"
attempt "$(allow --volume default)"
nvme disconnect-all
await refuse compgen -G '/sys/class/nvme-fabrics/ctl/nvme*'
hazelctl volume delete second --yes

step "no secret, a wrong one, and a wrong controller"
wrong=$(nvme gen-dhchap-key --nqn $friend)
refuse attempt --hostnqn $friend
await grep -q 'left without proving itself' /run/up.log
refuse attempt --hostnqn $friend --dhchap-secret "$wrong"
grep -q "refused host \"$friend\" .*: its secret is wrong" /run/up.log
refuse attempt --hostnqn $friend --dhchap-secret "$secret" --dhchap-ctrl-secret "$wrong"
kernel_said 1 'controller authentication failed'
grep -q 'it expects another secret of the controller' /run/up.log
refuse find_volume
stop up

step "another local user is served only with a secret, or once it is named"
# A socket that the kernel makes belongs to the user who asked for it.
chmod 666 /dev/nvme-fabrics
stranger() { setpriv --reuid=65534 --regid=65534 --clear-groups sh -c "$*"; }
nbd=nbd://127.0.0.1:10809/default
start up --nbd 127.0.0.1:10809
command=$(grep -m1 '^nvme connect' /run/up.out)
nbdinfo --size $nbd
refuse stranger nbdinfo --size $nbd
refuse stranger "$command"
grep -q 'user 65534 is not in .loopback_users' /run/up.log
grep -q 'is not allowed to use' /run/up.log
stranger "$command" "$options"
await find_volume
disconnect
stop up
sed -i '/^open_on_loopback/a loopback_users = ["nobody"]' $dir/local.toml
start up --nbd 127.0.0.1:10809
stranger nbdinfo --size $nbd
stranger "$command"
await find_volume
disconnect
stop up

step "three daemons, with each kind of secret that nvme-cli makes"
for service in kbs remote local; do start $service; done
connect local --hostnqn $friend --dhchap-secret "$secret"
read_sector
disconnect
for hmac in 1 2 3; do
  nvme gen-dhchap-key --nqn $friend --hmac $hmac >/run/host.key
  nvme gen-dhchap-key --nqn $friend --hmac $((hmac % 3 + 1)) >/run/ctrl.key
  options=$(allow --secret-file /run/host.key --ctrl-secret-file /run/ctrl.key --print-secrets)
  connect local "$options"
  read_sector
  disconnect
done
refuse attempt --hostnqn $friend --dhchap-secret "$secret" --dhchap-ctrl-secret "$ctrl_secret"

step "a restart under a connected host, and then a denial"
connect local "$options" --reconnect-delay 1 --ctrl-loss-tmo 120
crash local
start local
read_sector
hazelctl host deny $friend
refuse read_sector
await test ! -e "$dev"
for service in local remote kbs; do stop $service; done
refuse grep DHHC /run/{up,kbs,remote,local}.{log,out}
step passed
