# GKE admits the system priority classes only to a namespace that has a quota for them.
apiVersion: v1
kind: ResourceQuota
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  hard: {pods: 1M}
  scopeSelector:
    matchExpressions:
      - {scopeName: PriorityClass, operator: In, values: [system-node-critical, system-cluster-critical]}
