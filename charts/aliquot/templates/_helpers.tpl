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

{{/* A test keeps these two lists equal to the dialects in the code. */}}
{{- define "aliquot.countResources" -}}
["nvidia.com/gpu", "amd.com/gpu"]
{{- end }}
{{- define "aliquot.amountResources" -}}
["nvidia.com/gpumem", "nvidia.com/gpumem-percentage", "nvidia.com/gpucores", "amd.com/gpumem", "amd.com/gpucores"]
{{- end }}

{{- define "aliquot.profiles" -}}
["aliquot"{{ if .Values.scheduler.serveHamiSchedulerName }}, "hami-scheduler"{{ end }}]
{{- end }}

{{/* CEL: whether the pod spec that is given asks for anything of ours. */}}
{{- define "aliquot.asksForGpus" -}}
[{{ . }}.?containers.orValue([]), {{ . }}.?initContainers.orValue([])].exists(list, list.exists(container,
  container.?resources.?limits.orValue({}).exists(name,
    (name in {{ include "aliquot.countResources" . }} || name in {{ include "aliquot.amountResources" . }}
      || name.startsWith("nvidia.com/mig-") || name.startsWith("amd.com/") && name.contains("px_nps"))
    && container.resources.limits[name] != "0")))
{{- end }}
