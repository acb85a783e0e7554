{{/* An account for each who calls Aliquot's ports. It may use its own paths, and nothing else. */}}
{{- $callers := dict
  "status" (dict "verb" "get" "paths" (list "/status"))
  "metrics" (dict "verb" "get" "paths" (list "/metrics") "needsToken" .Values.metrics.serviceMonitor) }}
{{- if .Values.volcanoExtender.enabled }}
{{- $_ := set $callers "volcano" (dict "verb" "post" "paths" (list "/predicate" "/allocate" "/deallocate") "needsToken" true) }}
{{- end }}
{{- range $caller, $it := $callers }}
{{- $name := printf "%s-%s" $.Release.Name $caller }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
rules:
  - {nonResourceURLs: {{ toJson $it.paths }}, verbs: [{{ $it.verb }}]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $name }}}
subjects: [{kind: ServiceAccount, name: {{ $name }}, namespace: {{ $.Release.Namespace }}}]
{{- if $it.needsToken }}
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
  annotations: {kubernetes.io/service-account.name: {{ $name }}}
{{- end }}
{{- end }}
