# The image that scripts/image builds, wherever you have pushed it.
image: ""
imagePullPolicy: IfNotPresent
imagePullSecrets: []

# HOST:PORT of each broker, and of each gateway's `control` address. The first gateway that answers serves a volume, and the
# next is its standby.
brokers: []
gateways: []

# A Secret in this namespace whose entry `credential` is a tenant's. Classes that name no Secret use it, and it lets the
# driver list volumes and capacity.
defaultSecret: ""
# The name of the Secrets that classes refer to. The controller may read those, in any namespace, and no others.
secretName: hazel
# A ConfigMap in this namespace whose entry `policy.toml` says what evidence the services must show.
policyConfigMap: ""

storageClass:
  # Empty for none.
  name: hazel
  parameters:
    copies: "1"
# It needs the snapshot resources and their controller. Empty for no snapshots.
snapshotClass: hazel

kubeletDir: /var/lib/kubelet

controller:
  # Needed only if pods cannot reach Hazel.
  hostNetwork: false
  nodeSelector: {}
  tolerations: []
node:
  nodeSelector: {kubernetes.io/os: linux}
  tolerations: [{operator: Exists}]

sidecars:
  provisioner: registry.k8s.io/sig-storage/csi-provisioner:v6.4.1
  attacher: registry.k8s.io/sig-storage/csi-attacher:v4.13.1
  resizer: registry.k8s.io/sig-storage/csi-resizer:v2.3.1
  snapshotter: registry.k8s.io/sig-storage/csi-snapshotter:v8.7.1
  registrar: registry.k8s.io/sig-storage/csi-node-driver-registrar:v2.15.0
