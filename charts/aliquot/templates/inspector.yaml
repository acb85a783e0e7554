{{- $name := printf "%s-inspector" .Release.Name -}}
{{- $pass := printf "%s-pass" .Release.Name -}}
{{- /* `helm upgrade --reuse-values` brings no new defaults. */ -}}
{{- $values := merge (deepCopy (.Values.inspector | default dict)) (dict "resources" (dict "requests" (dict "cpu" "10m" "memory" "64Mi"))) -}}
{{- $groups := hasKey $values "groups" | ternary $values.groups (list "system:authenticated") -}}
{{- if ne (toString $values.enabled) "false" }}
# It is no part of the scheduler's pod, so that no question can slow the placing of pods.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector:
    matchLabels: {{- include "aliquot.labels" . | nindent 6 }}
      app.kubernetes.io/component: inspector
  template:
    metadata: {{- include "aliquot.podMetadata" (list . .Values.scheduler "inspector") | nindent 6 }}
    spec:
      serviceAccountName: {{ $name }}
      {{- include "aliquot.controlPod" . | nindent 6 }}
      containers:
        - name: inspector
          {{- include "aliquot.image" . | nindent 10 }}
          args: [inspector, "--name={{ .Release.Name }}", "--namespace={{ .Release.Namespace }}"]
          env: [{{ include "aliquot.noDevices" . }}, {{ include "aliquot.config" . }}]
          ports:
            - {name: inspector, containerPort: 9398}
          readinessProbe:
            httpGet: {path: /readyz, port: inspector, scheme: HTTPS}
            periodSeconds: 2
            timeoutSeconds: 5
          # It listens only once it has listed the cluster.
          startupProbe:
            httpGet: {path: /readyz, port: inspector, scheme: HTTPS}
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /readyz, port: inspector, scheme: HTTPS}
            timeoutSeconds: 10
          resources: {{ toJson $values.resources }}
          securityContext: {{ include "aliquot.confined" . }}
          terminationMessagePolicy: FallbackToLogsOnError
---
apiVersion: v1
kind: Service
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector: {{- include "aliquot.labels" . | nindent 4 }}
    app.kubernetes.io/component: inspector
  ports:
    - {name: inspector, port: 443, targetPort: inspector}
---
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
---
# It has no rights. A token of it only shows the inspector whose pods its bearer may list.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: {{ $pass }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
automountServiceAccountToken: false
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ $pass }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "aliquot.matchDefaults" (dict "matchLabels" (dict "kubernetes.io/metadata.name" .Release.Namespace)) | nindent 4 }}
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [serviceaccounts/token], resourceNames: [{{ $pass }}], scope: "*"}
  validations:
    - expression: >-
        object.spec.expirationSeconds <= 600 && size(object.spec.audiences) == 1
        && object.spec.audiences.all(audience, audience.startsWith("aliquot.dev/pods/")
          && authorizer.group("").resource("pods").namespace(audience == "aliquot.dev/pods/*" ? "" : audience.substring(17)).check("list").allowed())
      message: a pass is for ten minutes, and for a namespace whose pods you may list
      reason: Forbidden
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $pass }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  policyName: {{ $pass }}
  validationActions: [Deny]
---
# The commands know its name, and learn from it where the chart is.
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: aliquot.dev:ask
  labels: {{- include "aliquot.labels" . | nindent 4 }}
  annotations: {aliquot.dev/home: "{{ .Release.Namespace }}/{{ .Release.Name }}"}
rules:
  - {apiGroups: [rbac.authorization.k8s.io], resources: [clusterroles], resourceNames: ["aliquot.dev:ask"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: aliquot.dev:ask
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [serviceaccounts/token], resourceNames: [{{ $pass }}], verbs: [create]}
  - {apiGroups: [""], resources: [services/proxy], resourceNames: ["https:{{ $name }}:443"], verbs: [get]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
rules:
  - {apiGroups: [authentication.k8s.io], resources: [tokenreviews], verbs: [create]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
{{- with include "aliquot.useConstraints" (list . "nonroot-v2") }}
rules: {{- . | nindent 2 }}
{{- end }}
{{- $askers := list }}
{{- range $groups }}
{{- $askers = append $askers (dict "apiGroup" "rbac.authorization.k8s.io" "kind" "Group" "name" .) }}
{{- end }}
{{- $account := list (dict "kind" "ServiceAccount" "name" $name "namespace" .Release.Namespace) }}
{{- $viewer := printf "%s-viewer" .Release.Name }}
{{- range $kind := list "ClusterRole" "Role" }}
{{- range list (list "ask" "aliquot.dev:ask" $askers) (list "own" $name $account) (list "viewer" $viewer $account) }}
{{- if last . }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  name: {{ $name }}-{{ first . }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: {{ $kind }}, name: {{ index . 1 | quote }}}
subjects: {{ last . | toJson }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
