#!/bin/bash
# The CSI driver on a real kernel: csi-sanity, and then what that does not ask. The third argument is the directory of a tlshd,
# and the fourth that of csi-sanity and grpcurl.
# shellcheck source=tests/guest/common.sh
source "$(dirname "$0")/common.sh"

PATH=$3:$4:$PATH
export HAZEL_DIR=$dir
proto=$(dirname "$0")/../../proto/csi
modprobe -a tls gcm ctr ghash-generic aesni_intel xfs
printf '[authenticate]\nkeyrings=.nvme\n' >/run/tlshd.conf
tlshd -s -c /run/tlshd.conf 2>/run/tlshd.log &

# driver NAME ARGUMENT...
driver() {
  hazel-csi --socket "/run/$1.sock" "${@:2}" >"/run/$1.out" 2>>"/run/$1.log" &
  pids[$1]=$!
  await grep -qs ^ready "/run/$1.out"
}
start_node() { driver "$1" node --name "$1" --state "/run/$1"; }

# call DRIVER METHOD [FIELDS]
call() {
  local service=Node
  [[ $1 != controller ]] || service=Controller
  grpcurl -plaintext -import-path "$proto" -proto csi.proto -d "{${3-}}" "unix:///run/$1.sock" "csi.v1.$service/$2"
}
# refused STATUS COMMAND...
refused() {
  refuse "${@:2}" 2>/run/refusal.log
  grep -q "Code: $1" /run/refusal.log
}
writer='"access_mode": {"mode": 1}'
block="{\"block\": {}, $writer}" xfs="{\"mount\": {\"fs_type\": \"xfs\"}, $writer}" ext4="{\"mount\": {}, $writer}"

# create NAME CAPABILITY [FIELDS]: sets $volume.
create() {
  volume="\"volume_id\": $(call controller CreateVolume "\"name\": \"$1\", \"volume_capabilities\": [$2],
    \"capacity_range\": {\"required_bytes\": 1}${3:+, $3}" | jq .volume.volumeId)"
}
# publish NODE: sets $context.
publish() {
  context=$(call controller ControllerPublishVolume "$volume, \"node_id\": ${ids[$1]}, \"volume_capability\": $block" | jq .publishContext)
}
unpublish() { call controller ControllerUnpublishVolume "$volume, \"node_id\": ${ids[$1]}"; }
# stage NODE CAPABILITY PATH
stage() {
  mkdir -p "$3"
  call "$1" NodeStageVolume "$volume, \"publish_context\": $context, \"staging_target_path\": \"$3\", \"volume_capability\": $2"
}
unstage() { call "$1" NodeUnstageVolume "$volume, \"path\": \"$2\""; }
# expose NODE CAPABILITY STAGED PATH [FIELDS]
expose() {
  call "$1" NodePublishVolume "$volume, \"volume_capability\": $2, \"staging_target_path\": \"$3\", \"target_path\": \"$4\"${5:+, $5}"
}
hide() { call "$1" NodeUnpublishVolume "$volume, \"path\": \"$2\""; }

hazelctl init "$dir" --size 1M --control 127.0.0.1:7401 --kbs-listen 127.0.0.1:7400
for service in kbs remote local; do start $service; done
for tenant in alice bob; do hazelctl tenant create $tenant --out /run/$tenant.pem; done
driver controller controller --broker 127.0.0.1:7400 --gateway 127.0.0.1:7401 --credential /run/alice.pem
declare -A ids
for node in one two; do
  start_node $node
  ids[$node]=$(call $node NodeGetInfo | jq .nodeId)
done

step csi-sanity
csi-sanity --csi.endpoint /run/one.sock --csi.controllerendpoint /run/controller.sock --csi.mountdir /run/target \
  --csi.stagingdir /run/staging --csi.testvolumesize $((32 << 20)) --csi.testvolumeexpandsize $((64 << 20)) \
  --ginkgo.no-color --ginkgo.seed 1

step "a volume that holds anything is never formatted, nor given to another tenant or node"
create raw "$ext4"
publish one
refused FailedPrecondition stage two "$block" $mnt/raw
stage one "$block" $mnt/raw
expose one "$block" $mnt/raw /run/device
echo precious | dd of=/run/device bs=1M seek=9 conv=fsync status=none
refused FailedPrecondition stage one "$ext4" $mnt/raw
refused FailedPrecondition expose one "$ext4" $mnt/raw /run/pod
dd if=/run/device bs=1M skip=9 count=1 iflag=direct status=none | grep -ac precious
refused PermissionDenied call controller ControllerUnpublishVolume "$volume, \"secrets\": {\"credential\": $(jq -Rs . /run/bob.pem)}"

step "a format that was cut short is done again"
blkdiscard -f /run/device
hide one /run/device
mkdir /run/broken
cat >/run/broken/mkfs.ext4 <<'END'
#!/bin/bash
echo half | dd of="${!#}" bs=1M seek=1 conv=fsync
exit 1
END
chmod +x /run/broken/mkfs.ext4
crash one
PATH=/run/broken:$PATH start_node one
refused Internal stage one "$ext4" $mnt/raw
crash one
start_node one
stage one "$ext4" $mnt/raw
refused FailedPrecondition call controller DeleteVolume "$volume"

step "a node that was fenced off gets the volume again, and its old writes never land"
echo first >$mnt/raw/file
sync -f $mnt/raw
find_volume
unpublish one
# The first block of ext4 has its superblock, so the mount below would fail.
dd if=/dev/zero of="$dev" bs=4096 count=1 oflag=direct status=none &
late=$!
publish one
stage one "$ext4" $mnt/raw
refuse wait $late
[[ $(<$mnt/raw/file) == first ]]
unstage one $mnt/raw
unpublish one
call controller DeleteVolume "$volume"

step "XFS grows while it is in use and the driver restarts, and a clone is mounted beside it"
create origin "$xfs" '"parameters": {"sectorSize": "512"}'
origin=$volume
publish two
stage two "$xfs" $mnt/origin
expose two "$xfs" $mnt/origin /run/pod '"readonly": true'
refuse touch /run/pod/file
crash two
echo second >$mnt/origin/file
sync -f $mnt/origin
start_node two
larger="\"capacity_range\": {\"required_bytes\": $((600 << 20))}"
call controller ControllerExpandVolume "$volume, $larger"
call two NodeExpandVolume "$volume, $larger, \"volume_path\": \"$mnt/origin\""
(($(df --block-size=1M --output=size /run/pod | tail -n 1) > 500))
refused FailedPrecondition unstage two $mnt/origin
hide two /run/pod
stage two "$xfs" $mnt/origin
create copy "$xfs" "\"parameters\": {\"sectorSize\": \"512\"}, \"volume_content_source\": {\"volume\": {\"id\": ${origin#*: }}}"
publish two
refused FailedPrecondition stage two "${xfs/xfs/ext4}" $mnt/copy
stage two "$xfs" $mnt/copy
[[ $(<$mnt/copy/file) == second ]]

step "nothing is left"
for name in copy origin; do
  unstage two $mnt/$name
  unpublish two
  call controller DeleteVolume "$volume"
  volume=$origin
done
[[ $(call controller ListVolumes) == '{}' ]]
refuse find_volume
refuse grep nvme /proc/mounts
refuse grep -E 'NVMeTLSkey|PRIVATE KEY' /run/{controller,one,two}.log
step passed
