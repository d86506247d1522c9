#!/bin/bash
# The chart and the driver in a real cluster. scripts/test-kubernetes runs this in namespaces of its own, with the directories of
# Hazel's programs, of tlshd, and of Kubernetes' programs.
set -Eeuo pipefail
PATH=$1:$3:$PATH:/usr/sbin

# shellcheck source=tests/kubernetes/setup.sh
source "$(dirname "$0")/setup.sh"

step() { echo "[${SECONDS}s] $*"; }
await() {
  local deadline=$((SECONDS + 600))
  until "$@" &>await.log; do
    ((SECONDS < deadline)) || { echo "timed out waiting for: $*"; return 1; }
    sleep 1
  done
}
report() {
  echo "failed at $1; the logs are in $PWD"
  timeout 20 kubectl get pods,pvc,volumeattachments,events --all-namespaces
}
trap 'report "${BASH_SOURCE[0]}:$LINENO: $BASH_COMMAND"' ERR

alice() { kubectl --namespace alice "$@"; }
# claim NAME CLASS SIZE [FIELDS]
claim() {
  echo "{\"apiVersion\": \"v1\", \"kind\": \"PersistentVolumeClaim\", \"metadata\": {\"name\": \"$1\"}, \"spec\": {\"storageClassName\": \"$2\",
    \"accessModes\": [\"ReadWriteOnce\"], \"resources\": {\"requests\": {\"storage\": \"$3\"}}${4:+, $4}}}"
}
# A pod with the claim of the same name at /data.
pod() {
  alice create --filename - <<END
{apiVersion: v1, kind: Pod, metadata: {name: $1}, spec: {
  hostNetwork: true, restartPolicy: Never, terminationGracePeriodSeconds: 0, automountServiceAccountToken: false,
  containers: [{name: main, image: "localhost/busybox:test", args: [sleep, "100000"], volumeMounts: [{name: data, mountPath: /data}]}],
  volumes: [{name: data, persistentVolumeClaim: {claimName: $1}}]}}
END
  alice wait --for condition=ready --timeout 10m "pod/$1"
}
within() { alice exec "$1" -- sh -ec "cd /data; $2"; }
bound_claims_are() { alice get pvc --no-headers | grep -c Bound | grep -x "$1"; }
has_no_volumes() { [[ $(hazelctl --credential alice.pem volume list --json | jq '.volumes | length') == 0 ]]; }

cd "$(mktemp -d)"
mkdir node
ip link set lo up
ip address add $ip/32 dev lo

step "images, Hazel and the control plane"
make_disk "$1" >setup.log
start_hazel >>setup.log
start_control_plane "$3/../crd" >>setup.log
kubectl create namespace alice
alice create secret generic hazel --from-file credential=alice.pem
chart=(hazel "$repository/deploy/helm/hazel-csi" --namespace kube-system --set "brokers={$ip:7400}" --set "gateways={$ip:7401}"
  --set "image=localhost/hazel-csi:$(hazel-csi --version | cut -d' ' -f2)" --set controller.hostNetwork=true
  --set storageClass.parameters.copies=2)
for name in "${sidecars[@]}"; do chart+=(--set "sidecars.${name##*-}=localhost/$name:test"); done

step "100 claims, with the controller outside the guest, where times mean something"
start controller hazel-csi --socket "$PWD/csi.sock" controller --broker $ip:7400 --gateway $ip:7401 --credential alice.pem
mapfile -t options < <(helm template "${chart[@]}" | grep -oP -- '--(kube-api|feature-gates)[^"]*')
start provisioner csi-provisioner --csi-address "$PWD/csi.sock" --kubeconfig admin.json "${options[@]}"
kubectl create --filename - <<<'{"apiVersion": "storage.k8s.io/v1", "kind": "StorageClass", "metadata": {"name": "many"}, "provisioner": "hazel-csi"}'
await grep -q 'Started provisioner controller' provisioner.log
began=$SECONDS
for number in {1..100}; do claim "claim-$number" many 1Gi; done | alice create --filename - >/dev/null
await bound_claims_are 100
echo "they were bound in $((SECONDS - began)) s"
start_node "$2"
alice delete pvc --all --wait=false >/dev/null
await has_no_volumes
kill "${pids[controller]}" "${pids[provisioner]}"

step "the chart"
await kubectl wait --for condition=ready node/localhost
helm install "${chart[@]}" --wait --timeout 15m

step "a pod writes to a mirrored claim"
claim first hazel 64Mi | alice create --filename -
pod first
within first 'dd if=/dev/urandom of=early bs=1M count=4; sha256sum early >sums; sync'

step "it grows, and the node's driver is replaced"
alice patch pvc first --patch '{"spec": {"resources": {"requests": {"storage": "128Mi"}}}}'
kubectl --namespace kube-system rollout restart daemonset hazel-node
within first 'sha256sum -c sums'
kubectl --namespace kube-system rollout status daemonset hazel-node --timeout 10m
# The kubelet looks at a claim when its pod changes, and otherwise only once a minute.
alice annotate pod first looked=again
alice wait --for 'jsonpath={.status.capacity.storage}=128Mi' --timeout 10m pvc/first
(($(within first 'df -m .' | awk 'END {print $2}') > 100))

step "a snapshot is restored in a second pod"
alice create --filename - <<END
{apiVersion: snapshot.storage.k8s.io/v1, kind: VolumeSnapshot, metadata: {name: early},
 spec: {volumeSnapshotClassName: hazel, source: {persistentVolumeClaimName: first}}}
END
alice wait --for 'jsonpath={.status.readyToUse}=true' --timeout 10m volumesnapshot/early
within first 'dd if=/dev/urandom of=late bs=1M count=4; sha256sum late >>sums; sync'
claim second hazel 128Mi '"dataSource": {"apiGroup": "snapshot.storage.k8s.io", "kind": "VolumeSnapshot", "name": "early"}' |
  alice create --filename -
pod second
within second 'sha256sum -c sums; test ! -e late'

step "a server is killed"
kill -KILL "${pids[far]}"
within first 'dd if=/dev/urandom of=last bs=1M count=4; sha256sum last >>sums; sync'
# A new pod has a new mount, and so reads from Hazel.
alice delete pod first
detached() { (($(kubectl get volumeattachments --no-headers | wc -l) == 1)); }
await detached
pod first
within first 'sha256sum -c sums; test -e last'

step "nothing is left"
alice delete pods,volumesnapshots --all
alice delete pvc --all
await has_no_volumes
helm uninstall hazel --namespace kube-system
touch node/finished
wait "${pids[node]}"
rm -r "$PWD"
step passed
