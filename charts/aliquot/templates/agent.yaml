{{- $name := printf "%s-agent" .Release.Name -}}
# The agents watch it, so a change needs no restart.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
data:
  gpus.yaml: | {{- toYaml .Values.gpus | nindent 4 }}
---
apiVersion: apps/v1
kind: DaemonSet
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aliquot.labels" . | nindent 6 }}
      app.kubernetes.io/component: agent
  updateStrategy:
    # Two agents would each let pods into the same room.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}
  template:
    metadata: {{- include "aliquot.podMetadata" (list . .Values.agent "agent") | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "aliquot.nodePod" . | nindent 6 }}
      # The driver names the processes on a card by their ids on the host.
      hostPID: true
      containers:
        - name: agent
          {{- include "aliquot.image" . | nindent 10 }}
          args:
            - agent
            - --host-root=/host
            - --settings={{ .Release.Name }}
          env:
            - {{ include "aliquot.config" . }}
            - {{ include "aliquot.noDevices" . }}
            - name: NODE_NAME
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: spec.nodeName}}
            - name: POD_UID
              valueFrom: {fieldRef: {apiVersion: v1, fieldPath: metadata.uid}}
          ports:
            - {name: metrics, containerPort: 9394}
          # It answers once it has looked at the cards, which can take minutes on a large node.
          startupProbe:
            httpGet: {path: /healthz, port: metrics, scheme: HTTPS}
            periodSeconds: 1
            timeoutSeconds: 10
            failureThreshold: 600
          livenessProbe:
            httpGet: {path: /healthz, port: metrics, scheme: HTTPS}
            periodSeconds: 30
            timeoutSeconds: 20
            failureThreshold: 10
          resources: {{ toJson .Values.agent.resources }}
          securityContext: {privileged: true, readOnlyRootFilesystem: true}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            # The GPU Operator mounts and unmounts its driver while the agent runs.
            - {name: host, mountPath: /host, mountPropagation: HostToContainer}
      volumes:
        - name: host
          hostPath: {path: /}
