apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-metrics
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "aliquot.labels" . | nindent 4 }}
  ports:
    # The agents' and the scheduler's, whose numbers differ.
    - {name: metrics, port: 9394, targetPort: metrics}
{{- if .Values.metrics.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (include "aliquot.labels" . | fromYaml) .Values.metrics.labels | toJson }}
spec:
  # So the job is `aliquot`, as the rules expect.
  jobLabel: app.kubernetes.io/name
  selector:
    matchLabels: {{- include "aliquot.labels" . | nindent 6 }}
  endpoints:
    # `namespace`, `pod` and `container` name a card's user, not the agent.
    - port: metrics
      honorLabels: true
      scheme: https
      # Each pod signs its own certificate. The token is good for nothing but metrics.
      tlsConfig: {insecureSkipVerify: true}
      authorization:
        credentials: {name: {{ .Release.Name }}-metrics, key: token}
{{- end }}
{{- if .Values.metrics.rules }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}
  labels: {{ merge (include "aliquot.labels" . | fromYaml) .Values.metrics.labels | toJson }}
spec: {{- .Files.Get "files/rules.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.metrics.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  labels: {{- include "aliquot.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  aliquot.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
