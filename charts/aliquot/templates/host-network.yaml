{{- if .Values.webhook.hostNetwork }}
{{- $port := .Values.webhook.hostPort | default 9397 }}
# The scheduler stays on the pods' network. Here, any other such pod could call its extender.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ .Release.Name }}-webhook
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    # A new pod may need the port of an old one.
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  selector:
    matchLabels: {{- include "aliquot.labels" . | nindent 6 }}
      app.kubernetes.io/component: webhook
  template:
    metadata: {{- include "aliquot.podMetadata" (list . .Values.scheduler "webhook") | nindent 6 }}
    spec:
      hostNetwork: true
      {{- include "aliquot.replicaPod" (list . "webhook") | nindent 6 }}
      containers:
        - {{ include "aliquot.replicaContainer" . | indent 10 | trim }}
          args:
            - scheduler
            - --webhook-only
            - --webhook-address=0.0.0.0:{{ $port }}
            - --name={{ .Release.Name }}
            - --namespace={{ .Release.Namespace }}
          ports:
            - {name: webhook, containerPort: {{ $port }}, hostPort: {{ $port }}}
---
{{ include "aliquot.replicaBudget" (list . "webhook") }}
{{- end }}
