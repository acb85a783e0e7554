{{- $agent := printf "%s-agent" .Release.Name -}}
{{- $scheduler := printf "%s-scheduler" .Release.Name -}}
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $agent }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [nodes/status], verbs: [patch]}
  - {apiGroups: [""], resources: [pods, namespaces], verbs: [list, watch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get]}
  - {apiGroups: [resource.k8s.io], resources: [resourceslices], verbs: [list, watch, create, update, delete]}
  - {apiGroups: [events.k8s.io], resources: [events], verbs: [create]}
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
  - {apiGroups: [authorization.k8s.io], resources: [subjectaccessreviews], verbs: [create]}
---
# What the extender needs beyond kube-scheduler's own roles.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $scheduler }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [pods], verbs: [patch]}
  - {apiGroups: [""], resources: [pods/eviction], verbs: [create]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims], verbs: [get, list, watch, patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaims/status, resourceclaims/binding], verbs: [patch]}
  - {apiGroups: [resource.k8s.io], resources: [resourceclaimtemplates, deviceclasses], verbs: [get]}
  - {apiGroups: [""], resources: [resourcequotas], verbs: [list, watch]}
  - {apiGroups: [""], resources: [resourcequotas/status], verbs: [patch]}
  - {apiGroups: [scheduling.k8s.io, scheduling.x-k8s.io, scheduling.volcano.sh], resources: [podgroups, workloads], verbs: [list]}
  - {apiGroups: [""], resources: [nodes], verbs: [patch]}
  - {apiGroups: [node.k8s.io], resources: [runtimeclasses], verbs: [get]}
  - apiGroups: [admissionregistration.k8s.io]
    resources: [mutatingwebhookconfigurations]
    resourceNames: [{{ .Release.Name }}]
    verbs: [get, list, watch, patch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $scheduler }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [secrets], resourceNames: [{{ .Release.Name }}], verbs: [get, list, watch, update]}
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Release.Name }}-defrag], verbs: [list, watch, patch]}
  - {apiGroups: [coordination.k8s.io], resources: [leases], resourceNames: [{{ $scheduler }}], verbs: [get, list, watch, update]}
  {{- if (include "aliquot.autoscaling" . | fromJson).pools }}
  - {apiGroups: [""], resources: [pods], verbs: [create]}
  {{- end }}
  {{- include "aliquot.useConstraints" (list . (ternary "privileged" "nonroot-v2" (.Values.webhook.hostNetwork | default false))) | nindent 2 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $agent }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [configmaps], resourceNames: [{{ .Release.Name }}], verbs: [list, watch]}
  {{- include "aliquot.useConstraints" (list . "privileged") | nindent 2 }}
{{- range $account, $roles := dict $agent (list $agent) $scheduler (list $scheduler "system:kube-scheduler" "system:volume-scheduler") }}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $account }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ $account }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $account }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}]
{{- range $roles }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ replace "system:" (printf "%s-as-" $.Release.Name) . }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ quote . }}}
subjects: [{kind: ServiceAccount, name: {{ $account }}, namespace: {{ $.Release.Namespace }}}]
{{- end }}
{{- end }}
