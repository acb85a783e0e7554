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

{{/* For the two pods on each GPU node. */}}
{{- define "aliquot.nodePod" -}}
priorityClassName: {{ quote .Values.agent.priorityClassName }}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.agent.nodeSelector | toJson }}
tolerations: {{ toJson .Values.agent.tolerations }}
{{- end }}

{{/* JSON. The default is repeated for `helm upgrade --reuse-values`, which brings no new ones. */}}
{{- define "aliquot.monitorNamespaces" -}}
{{- $listed := hasKey .Values.nvidia "monitorNamespaces" | ternary .Values.nvidia.monitorNamespaces (list "kube-system" "gpu-operator") }}
{{- append $listed .Release.Namespace | uniq | toJson }}
{{- end }}

{{/* For the pods that need no GPU node and no privilege. */}}
{{- define "aliquot.controlPod" -}}
imagePullSecrets: {{ toJson .Values.imagePullSecrets }}
nodeSelector: {{ merge (dict "kubernetes.io/os" "linux") .Values.scheduler.nodeSelector | toJson }}
tolerations: {{ toJson .Values.scheduler.tolerations }}
securityContext: {runAsNonRoot: true, runAsUser: 65532, seccompProfile: {type: RuntimeDefault}}
{{- end }}
{{- define "aliquot.confined" -}}
{allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
{{- end }}

{{- define "aliquot.profiles" -}}
["aliquot"{{ if .Values.scheduler.serveHamiSchedulerName }}, "hami-scheduler"{{ end }}]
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
  "profiles" (include "aliquot.profiles" . | fromJsonArray)
  "runtimeClassName" (.Values.nvidia.runtimeClassName | default nil)
  "volcanoAddress" (ternary "0.0.0.0:8781" nil (.Values.volcanoExtender.enabled | default false))
  "driverRoot" (.Values.nvidia.driverRoot | default nil)
  "runtimeSocket" (.Values.agent.runtimeSocket | default nil)
  "monitorNamespaces" (include "aliquot.monitorNamespaces" . | fromJsonArray)
  "hamiMetrics" (.Values.metrics.hamiNames | default false) -}}
{name: ALIQUOT_CONFIG, value: {{ toJson $set | quote }}}
{{- end }}
