{{- define "aliquot.labels" -}}
app.kubernetes.io/name: aliquot
app.kubernetes.io/instance: {{ .Release.Name }}
{{- end }}

{{- define "aliquot.image" -}}
image: "{{ required "set image.repository to where you pushed the image that `cargo xtask image` built" .Values.image.repository }}:{{ .Values.image.tag | default .Chart.AppVersion }}"
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* The image asks NVIDIA's runtime for every card, as GPU Feature Discovery's does. */}}
{{- define "aliquot.noDevices" -}}
{name: NVIDIA_VISIBLE_DEVICES, value: void}
{{- end }}

{{/* It takes the chart's root and the pod's values. An empty list is not stored, and would show as drift. */}}
{{- define "aliquot.anyPod" -}}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") (last .).nodeSelector | toJson }}
{{- with (first .).Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- with (last .).affinity }}
affinity: {{ toJson . }}
{{- end }}
{{- with (last .).tolerations }}
tolerations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* It takes the chart's root, the pod's values and the component's name. */}}
{{- define "aliquot.podMetadata" -}}
{{- $values := index . 1 -}}
labels: {{ merge (dict "app.kubernetes.io/component" (last .)) (include "aliquot.labels" (first .) | fromYaml) ($values.podLabels | default dict) | toJson }}
{{- with $values.podAnnotations }}
annotations: {{ toJson . }}
{{- end }}
{{- end }}

{{/* For the two pods on each GPU node. */}}
{{- define "aliquot.nodePod" -}}
priorityClassName: {{ quote .Values.agent.priorityClassName }}
{{ include "aliquot.anyPod" (list . .Values.agent) }}
{{- end }}

{{/* JSON. The default is repeated for `helm upgrade --reuse-values`, which brings no new ones. */}}
{{- define "aliquot.monitorNamespaces" -}}
{{- $listed := hasKey .Values.nvidia "monitorNamespaces" | ternary .Values.nvidia.monitorNamespaces (list "kube-system" "gpu-operator") }}
{{- append $listed .Release.Namespace | uniq | toJson }}
{{- end }}

{{/* For the pods that need no GPU node and no privilege. */}}
{{- define "aliquot.controlPod" -}}
{{ include "aliquot.anyPod" (list . .Values.scheduler) }}
securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
{{- end }}
{{- define "aliquot.confined" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{/* For the pods that serve the webhook. It takes the chart's root and the component's name. */}}
{{- define "aliquot.replicaPod" -}}
{{- $root := first . -}}
serviceAccountName: {{ $root.Release.Name }}-scheduler
priorityClassName: {{ quote $root.Values.scheduler.priorityClassName }}
{{ include "aliquot.controlPod" $root }}
topologySpreadConstraints:
  - maxSkew: 1
    topologyKey: kubernetes.io/hostname
    whenUnsatisfiable: ScheduleAnyway
    matchLabelKeys: [pod-template-hash]
    labelSelector:
      matchLabels: {{- include "aliquot.labels" $root | nindent 8 }}
        app.kubernetes.io/component: {{ last . }}
{{- end }}
{{- define "aliquot.replicaContainer" -}}
name: aliquot
{{ include "aliquot.image" . }}
env: [{{ include "aliquot.noDevices" . }}, {{ include "aliquot.config" . }}]
# The API server calls the webhook until it has heard that the pod is going.
lifecycle:
  preStop: {sleep: {seconds: 5}}
readinessProbe:
  httpGet: {path: /readyz, port: webhook, scheme: HTTPS}
  periodSeconds: 2
  timeoutSeconds: 5
livenessProbe:
  httpGet: {path: /healthz, port: webhook, scheme: HTTPS}
  initialDelaySeconds: 30
  timeoutSeconds: 5
resources: {{ toJson .Values.scheduler.resources }}
securityContext: {{ include "aliquot.confined" . }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}
{{- define "aliquot.replicaBudget" -}}
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ (first .).Release.Name }}-{{ last . }}
  labels: {{- include "aliquot.labels" (first .) | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{- include "aliquot.labels" (first .) | nindent 6 }}
      app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* On OpenShift, the rule that lets a pod in. It takes the chart's root and one of the platform's own constraints. */}}
{{- define "aliquot.useConstraints" -}}
{{- if (first .).Capabilities.APIVersions.Has "security.openshift.io/v1" -}}
- {apiGroups: [security.openshift.io], resources: [securitycontextconstraints], resourceNames: [{{ last . }}], verbs: [use]}
{{- end }}
{{- end }}

{{/* Not empty if the cluster has DRA. With no cluster to ask, Helm 4 lists its API whatever the version. */}}
{{- define "aliquot.hasDra" -}}
{{ if and (.Capabilities.APIVersions.Has "resource.k8s.io/v1") (semverCompare ">=1.34-0" .Capabilities.KubeVersion.Version) }}true{{ end }}
{{- end }}

{{- define "aliquot.profiles" -}}
["aliquot"{{ if .Values.scheduler.serveHamiSchedulerName }}, "hami-scheduler"{{ end }}{{ if include "aliquot.hasDra" . }}, "aliquot-claims"{{ end }}]
{{- end }}

{{/* A variable with the one configuration, which `Config` in crates/model reads. */}}
{{- define "aliquot.config" -}}
{{- $requests := deepCopy .Values.requests }}
{{- /* A value that was set to null is gone, and the templates take that for false. */}}
{{- range list "volcano" "tkestack" }}{{ $_ := set $requests . (get $requests . | empty | not) }}{{ end }}
{{- $set := dict
  "version" 1
  "requests" $requests
  "placement" (dict "nodePolicy" (.Values.placement.nodePolicy | default nil) "cardPolicy" (.Values.placement.cardPolicy | default nil) "podsWithoutGpus" (.Values.placement.podsWithoutGpus | default false))
  "teams" (.Values.teams | default dict)
  "profiles" (include "aliquot.profiles" . | fromJsonArray)
  "runtimeClassName" (.Values.nvidia.runtimeClassName | default nil)
  "volcanoAddress" (ternary "0.0.0.0:8781" nil (.Values.volcanoExtender.enabled | default false))
  "driverRoot" (.Values.nvidia.driverRoot | default nil)
  "runtimeSocket" (.Values.agent.runtimeSocket | default nil)
  "monitorNamespaces" (include "aliquot.monitorNamespaces" . | fromJsonArray)
  "autoscaling" (include "aliquot.autoscaling" . | fromJson)
  "hamiMetrics" (.Values.metrics.hamiNames | default false) -}}
{name: ALIQUOT_CONFIG, value: {{ toJson $set | quote }}}
{{- end }}
