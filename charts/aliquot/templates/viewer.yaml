# What `plan --live` and a plain `defrag` need, and the inspector. The chart binds neither to any person.
# They show every pod's spec, variables included, so they are for operators and not for tenants.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ .Release.Name }}-viewer
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [namespaces, nodes, pods, resourcequotas], verbs: [get, list, watch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [list, watch]}
  - {apiGroups: [policy], resources: [poddisruptionbudgets], verbs: [list]}
  - {apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh], resources: [priorityclasses, podgroups, workloads], verbs: [list]}
---
# The figures of use come from the agents. It is a Role, so that it reaches no tenant's pod.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ .Release.Name }}-viewer
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods/proxy], verbs: [get]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Release.Name }}-defrag], verbs: [get]}
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ .Release.Name }}-status], verbs: [create]}
