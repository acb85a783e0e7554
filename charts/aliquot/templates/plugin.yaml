# It has no token. The account is only for OpenShift, which admits a pod by its account's rights.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ .Release.Name }}-plugin
  labels: {{- include "aliquot.labels" . | nindent 4 }}
{{- with include "aliquot.useConstraints" (list . "privileged") }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $.Release.Name }}-plugin
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
rules:
  {{ . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $.Release.Name }}-plugin
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $.Release.Name }}-plugin}
subjects: [{kind: ServiceAccount, name: {{ $.Release.Name }}-plugin, namespace: {{ $.Release.Namespace }}}]
{{- end }}
---
# Apart from the agent, as the kubelet fails any GPU pod that it meets while no plugin is registered.
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ .Release.Name }}-plugin
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aliquot.labels" . | nindent 6 }}
      app.kubernetes.io/component: plugin
  updateStrategy:
    # A new one takes the kubelet's connections over from the old one, which must still run.
    rollingUpdate: {maxSurge: 10%, maxUnavailable: 0}
  template:
    metadata: {{- include "aliquot.podMetadata" (list . .Values.agent "plugin") | nindent 6 }}
    spec:
      serviceAccountName: {{ .Release.Name }}-plugin
      automountServiceAccountToken: false
      {{- include "aliquot.nodePod" . | nindent 6 }}
      # Only root, and under SELinux only this type, may make a socket in the kubelet's directory.
      securityContext: {runAsUser: 0, seLinuxOptions: {type: spc_t}, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: plugin
          {{- include "aliquot.image" . | nindent 10 }}
          args: [plugin, --host-root=/host]
          env: [{{ include "aliquot.noDevices" . }}]
          readinessProbe:
            httpGet: {path: /readyz, port: 9396}
            periodSeconds: 2
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9396}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {{ include "aliquot.confined" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: kubelet, mountPath: /host/var/lib/kubelet/device-plugins}
            - {name: shared, mountPath: /host/var/lib/aliquot/plugin}
      volumes:
        - name: kubelet
          hostPath: {path: /var/lib/kubelet/device-plugins}
        - name: shared
          hostPath: {path: /var/lib/aliquot/plugin, type: DirectoryOrCreate}
