#!/bin/bash
# Starts Hazel, Kubernetes' control plane and the node, for cluster.sh.

repository=$(realpath "$(dirname "${BASH_SOURCE[0]}")/../..")
# The first address of the services' range, so that pods reach the API server with no proxy.
ip=192.0.2.1
sidecars=(provisioner attacher resizer snapshotter node-driver-registrar)
declare -A pids

# start NAME COMMAND...
start() {
  "${@:2}" >"$1.log" 2>&1 &
  pids[$1]=$!
}

# Two servers with a disk each, and the tenant alice.
start_hazel() {
  export HAZEL_DIR=$PWD/hazel XDG_STATE_HOME=$PWD/state
  hazelctl init hazel --size 1M --listen $ip:4420 --control $ip:7401 --kbs-listen $ip:7400
  for service in kbs remote local; do start $service hazel-$service --config hazel/$service.toml; done
  await grep -q ^ready local.log
  hazelctl machine enrol far --role remote --out far --listen 127.0.0.1:4431
  start far hazel-remote --config far/remote.toml
  await grep -q ^ready far.log
  hazelctl --dir far disk add far/disk.img --name far --size 4G
  hazelctl tenant create alice
}

# kubeconfig FILE TOKEN
kubeconfig() {
  jq -n --arg server https://$ip --arg token "$2" --arg ca "$(base64 -w0 certificates/apiserver.crt)" '{
    apiVersion: "v1", kind: "Config", "current-context": "test",
    clusters: [{name: "test", cluster: {server: $server, "certificate-authority-data": $ca}}],
    users: [{name: "test", user: {token: $token}}],
    contexts: [{name: "test", context: {cluster: "test", user: "test"}}]}' >"$1"
}

start_control_plane() {
  openssl genrsa -out accounts.key 2048
  printf '%s\n' admin,admin,1,system:masters node,system:node:localhost,2,system:nodes >tokens.csv
  start etcd etcd --data-dir etcd --unsafe-no-fsync
  start api kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certificates --secure-port 443 \
    --advertise-address $ip --service-cluster-ip-range 192.0.2.0/24 --endpoint-reconciler-type none \
    --authorization-mode Node,RBAC --token-auth-file tokens.csv --allow-privileged --kubelet-preferred-address-types Hostname \
    --service-account-{key,signing-key}-file=accounts.key --service-account-issuer https://kubernetes.default.svc
  await test -s certificates/apiserver.key
  kubeconfig admin.json admin
  kubeconfig node/kubeconfig node
  export KUBECONFIG=$PWD/admin.json KUBECACHEDIR=$PWD/cache HELM_CACHE_HOME=$PWD/cache
  await kubectl get --raw /readyz
  start manager kube-controller-manager --kubeconfig admin.json --leader-elect=false --node-monitor-grace-period 30m \
    --root-ca-file certificates/apiserver.crt --service-account-private-key-file accounts.key
  start scheduler kube-scheduler --kubeconfig admin.json --leader-elect=false
  kubectl create --kustomize "$1"
  kubectl wait --for condition=established crd --all
  start snapshots snapshot-controller --kubeconfig admin.json
}

# image NAME PROGRAM [ENTRYPOINT]: an image with nothing but one program.
image() {
  install -D "$(command -v "$2")" "images/$1/usr/bin/${3:-$2}"
  "$repository/scripts/pack-image" "images/$1" "$1:test" "images/$1.tar" "/usr/bin/${3:-$2}"
}

# The node's disk, with all images on it. In the guest, unpacking those would take many minutes.
make_disk() {
  for name in "${sidecars[@]}"; do image "$name" "csi-$name"; done
  mkdir -p images/busybox/usr/bin
  for applet in sh sleep dd sha256sum df sync; do ln -s busybox images/busybox/usr/bin/$applet; done
  image busybox busybox
  # A sandbox only has to wait.
  printf '#!/usr/bin/sh\nexec sleep 100000\n' >images/busybox/usr/bin/pause
  chmod +x images/busybox/usr/bin/pause
  "$repository/scripts/pack-image" images/busybox pause:test images/pause.tar /usr/bin/pause
  "$repository/scripts/image" --binaries "$1" --output images/driver.tar
  printf 'version = 2\ndisabled_plugins = ["io.containerd.grpc.v1.cri", "io.containerd.internal.v1.opt"]\n' >importer.toml
  start importer containerd --config importer.toml --root disk/containerd --state importer --address "$PWD/importer.sock"
  await test -S importer.sock
  for archive in images/*.tar; do ctr --address "$PWD/importer.sock" --namespace k8s.io images import "$archive"; done
  kill "${pids[importer]}"
  wait "${pids[importer]}"
  mkdir disk/kubelet
  mkfs.ext4 -q -b 4096 -d disk disk.img 4G
  rm -r disk images
}

# start_node TLS_TOOLS
start_node() {
  GUEST_MEM=4G GUEST_CPUS=1 start node "$repository/scripts/guest" --forward 10250 --nvme disk.img --scratch node --timeout 3600 -- \
    "$(printf '%q ' "$repository/tests/kubernetes/node.sh" "$1")"
}
