{{- $name := printf "%s-withdraw" .Release.Name -}}
{{- define "aliquot.withdrawMetadata" -}}
name: {{ .Release.Name }}-withdraw
labels: {{- include "aliquot.labels" . | nindent 2 }}
annotations:
  # After the agents have lost their rights, so that none can label its node again.
  helm.sh/hook: post-delete
  helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
{{- end -}}
apiVersion: v1
kind: ServiceAccount
metadata: {{- include "aliquot.withdrawMetadata" . | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata: {{- include "aliquot.withdrawMetadata" . | nindent 2 }}
rules:
  - {apiGroups: [""], resources: [nodes, nodes/status], verbs: [list, patch]}
  {{- include "aliquot.useConstraints" (list . "nonroot-v2") | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata: {{- include "aliquot.withdrawMetadata" . | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ .Release.Namespace }}}]
---
apiVersion: batch/v1
kind: Job
metadata: {{- include "aliquot.withdrawMetadata" . | nindent 2 }}
    helm.sh/hook-weight: "1"
spec:
  template:
    spec:
      restartPolicy: OnFailure
      serviceAccountName: {{ $name }}
      {{- include "aliquot.controlPod" . | nindent 6 }}
      containers:
        - name: withdraw
          {{- include "aliquot.image" . | nindent 10 }}
          args:
            - withdraw
            {{- if not .Values.gpus.vendorLabels }}
            - --keep-vendor-labels
            {{- end }}
          env: [{{ include "aliquot.noDevices" . }}, {{ include "aliquot.config" . }}]
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {{ include "aliquot.confined" . }}
