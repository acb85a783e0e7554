{{- if .Values.volcanoExtender.enabled }}
# It answers only the account in callers.yaml. No call to it writes anything to the cluster.
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}-volcano
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector: {{- include "aliquot.labels" . | nindent 4 }}
    app.kubernetes.io/component: scheduler
  # A replica knows only the reservations that were made with it.
  sessionAffinity: ClientIP
  ports:
    - {name: volcano, port: 80, targetPort: 8781}
{{- end }}
