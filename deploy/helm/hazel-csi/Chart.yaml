apiVersion: v2
name: hazel-csi
description: Hazel's CSI driver, for a deployment that exists already
type: application
version: 0.2.0
appVersion: 0.2.0
kubeVersion: ">=1.28.0-0"
