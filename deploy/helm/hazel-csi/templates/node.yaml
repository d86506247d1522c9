{{- $plugin := printf "%s/plugins/hazel-csi" .Values.kubeletDir }}
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-node
  namespace: {{ .Release.Namespace }}
spec:
  selector:
    matchLabels: &labels
      app.kubernetes.io/instance: {{ .Release.Name }}
      app.kubernetes.io/component: node
  template:
    metadata:
      labels: *labels
    spec:
      automountServiceAccountToken: false
      priorityClassName: system-node-critical
      # The kernel's connections must outlive this pod, and the node's tlshd must see them.
      hostNetwork: true
      nodeSelector: {{ toJson .Values.node.nodeSelector }}
      tolerations: {{ toJson .Values.node.tolerations }}
      imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
      containers:
        - name: driver
          {{- include "hazel.image" . | nindent 10 }}
          # Kubernetes lets only a privileged container make mounts for others.
          securityContext: {privileged: true}
          args: [node, --name=$(NODE), --state=/csi/state]
          env:
            - {name: NODE, valueFrom: {fieldRef: {fieldPath: spec.nodeName}}}
          volumeMounts:
            - {name: plugin, mountPath: /csi}
            - {name: devices, mountPath: /dev}
            - {name: kubelet, mountPath: {{ quote .Values.kubeletDir }}, mountPropagation: Bidirectional}
        - name: registrar
          image: {{ quote .Values.sidecars.registrar }}
          imagePullPolicy: {{ .Values.imagePullPolicy }}
          {{- include "hazel.unprivileged" . | nindent 10 }}
          args: [--csi-address=/csi/csi.sock, {{ printf "--kubelet-registration-path=%s/csi.sock" $plugin | quote }}]
          volumeMounts:
            - {name: plugin, mountPath: /csi}
            - {name: registration, mountPath: /registration}
      volumes:
        - {name: plugin, hostPath: {path: {{ quote $plugin }}, type: DirectoryOrCreate}}
        - {name: registration, hostPath: {path: {{ printf "%s/plugins_registry" .Values.kubeletDir | quote }}, type: Directory}}
        - {name: kubelet, hostPath: {path: {{ quote .Values.kubeletDir }}, type: Directory}}
        - {name: devices, hostPath: {path: /dev, type: Directory}}
