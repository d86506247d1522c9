apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-controller
  namespace: {{ .Release.Namespace }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: &labels
      app.kubernetes.io/instance: {{ .Release.Name }}
      app.kubernetes.io/component: controller
  template:
    metadata:
      labels: *labels
    spec:
      serviceAccountName: {{ .Release.Name }}-controller
      priorityClassName: system-cluster-critical
      hostNetwork: {{ .Values.controller.hostNetwork }}
      nodeSelector: {{ toJson .Values.controller.nodeSelector }}
      tolerations: {{ toJson .Values.controller.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      securityContext: {runAsNonRoot: true, runAsUser: 65532, fsGroup: 65532, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: driver
          {{- include "hazel.image" . | nindent 10 }}
          {{- include "hazel.unprivileged" . | nindent 10 }}
          args:
            - controller
            {{- range .Values.brokers | default (list "") }}
            - {{ printf "--broker=%s" (required "set `brokers`" .) | quote }}
            {{- end }}
            {{- range .Values.gateways | default (list "") }}
            - {{ printf "--gateway=%s" (required "set `gateways`" .) | quote }}
            {{- end }}
            {{- if .Values.defaultSecret }}
            - --credential=/secret/credential
            {{- end }}
            {{- if .Values.policyConfigMap }}
            - --policy=/policy/policy.toml
            {{- end }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
            {{- if .Values.defaultSecret }}
            - {name: secret, mountPath: /secret, readOnly: true}
            {{- end }}
            {{- if .Values.policyConfigMap }}
            - {name: policy, mountPath: /policy, readOnly: true}
            {{- end }}
        {{- $options := dict
          "provisioner" (list "--default-fstype=ext4" "--feature-gates=Topology=false" "--kube-api-qps=50" "--kube-api-burst=100")
          "attacher" (list)
          "resizer" (list "--handle-volume-inuse-error=false") }}
        {{- if .Values.snapshotClass }}{{ $_ := set $options "snapshotter" (list) }}{{ end }}
        {{- range $name, $own := $options }}
        - name: {{ $name }}
          image: {{ get $.Values.sidecars $name | quote }}
          imagePullPolicy: {{ $.Values.imagePullPolicy }}
          {{- include "hazel.unprivileged" $ | nindent 10 }}
          {{- /* A call may wait for a gateway that hangs, and then for a takeover. */}}
          args: {{ concat (list "--csi-address=/csi/csi.sock" "--timeout=2m" "--leader-election") $own | toJson }}
          volumeMounts:
            - {name: socket, mountPath: /csi}
        {{- end }}
      volumes:
        - {name: socket, emptyDir: {}}
        {{- with .Values.defaultSecret }}
        - {name: secret, secret: {secretName: {{ quote . }}, defaultMode: 0440}}
        {{- end }}
        {{- with .Values.policyConfigMap }}
        - {name: policy, configMap: {name: {{ quote . }}}}
        {{- end }}
