apiVersion: storage.k8s.io/v1
kind: CSIDriver
metadata:
  name: hazel-csi
spec:
  attachRequired: true
  fsGroupPolicy: File
{{- if .Values.storageClass.name }}
---
apiVersion: storage.k8s.io/v1
kind: StorageClass
metadata:
  name: {{ .Values.storageClass.name | quote }}
provisioner: hazel-csi
allowVolumeExpansion: true
parameters:
  {{- range $key, $value := .Values.storageClass.parameters }}
  {{- /* Helm reads a number as a float, which would print a million as 1e+06. */}}
  {{ $key | quote }}: {{ ternary (int64 $value) $value (kindIs "float64" $value) | quote }}
  {{- end }}
  {{- if not .Values.defaultSecret }}
  {{- range list "provisioner" "controller-publish" "controller-expand" }}
  csi.storage.k8s.io/{{ . }}-secret-name: {{ $.Values.secretName | quote }}
  csi.storage.k8s.io/{{ . }}-secret-namespace: ${pvc.namespace}
  {{- end }}
  {{- end }}
{{- end }}
{{- if .Values.snapshotClass }}
---
apiVersion: snapshot.storage.k8s.io/v1
kind: VolumeSnapshotClass
metadata:
  name: {{ .Values.snapshotClass | quote }}
driver: hazel-csi
deletionPolicy: Delete
{{- if not .Values.defaultSecret }}
parameters:
  csi.storage.k8s.io/snapshotter-secret-name: {{ .Values.secretName | quote }}
  csi.storage.k8s.io/snapshotter-secret-namespace: ${volumesnapshot.namespace}
{{- end }}
{{- end }}
