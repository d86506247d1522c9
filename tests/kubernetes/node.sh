#!/bin/bash
# The guest: a node with containerd, a kubelet and the tlshd in the directory $1. Once it is told to, it checks that nothing is left.
set -euo pipefail
PATH=$1:$PATH:/usr/sbin

modprobe -a nvme-tcp tls gcm ctr ghash-generic aesni_intel ext4 xfs
ip route add default via 10.0.2.2
mount -t cgroup2 none /sys/fs/cgroup
mount --mkdir -t devpts none /dev/pts
mount --mkdir /dev/nvme0n1 /run/disk
mount --mkdir --bind /run/disk/kubelet /var/lib/kubelet
mount --make-rshared /

printf '[authenticate]\nkeyrings=.nvme\n' >/run/tlshd.conf
tlshd -s -c /run/tlshd.conf 2>"$SCRATCH/tlshd.log" &

# All pods use the node's network, but the node is ready only with such a file.
mkdir -p /etc/cni/net.d
echo '{"cniVersion": "0.4.0", "name": "none", "plugins": [{"type": "loopback"}]}' >/etc/cni/net.d/none.conflist
cat >/run/containerd.toml <<END
version = 2
root = "/run/disk/containerd"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "localhost/pause:test"
disable_apparmor = true
END
containerd --config /run/containerd.toml &>"$SCRATCH/containerd.log" &
until [[ -S /run/containerd/containerd.sock ]]; do sleep 0.5; done
kubelet --kubeconfig "$SCRATCH/kubeconfig" --hostname-override localhost --make-iptables-util-chains=false --resolv-conf= \
  --eviction-hard= --housekeeping-interval 5m --runtime-request-timeout 10m &>"$SCRATCH/kubelet.log" &

until [[ -e $SCRATCH/finished ]]; do sleep 2; done
if grep -x tcp /sys/class/nvme/*/transport || grep '^/dev/nvme' /proc/mounts | grep -v '^/dev/nvme0n1 '; then
  echo "a connection or a mount is left"
  exit 1
fi
