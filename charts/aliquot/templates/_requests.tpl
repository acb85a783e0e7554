{{/*
The dialects in use, by their counts: all the amounts of each, and those that imply a count of 1.
A test keeps this equal to the code.
*/}}
{{- define "aliquot.stockDialects" -}}
nvidia.com/gpu:
  implying: [nvidia.com/gpumem, nvidia.com/gpumem-percentage, nvidia.com/gpucores]
  others: [nvidia.com/priority]
amd.com/gpu:
  others: [amd.com/gpumem, amd.com/gpucores]
{{- if .Values.requests.volcano }}
volcano.sh/vgpu-number:
  implying: [volcano.sh/vgpu-memory, volcano.sh/vgpu-memory-percentage]
  others: [volcano.sh/vgpu-cores]
volcano.sh/gpu-number:
  implying: [volcano.sh/gpu-memory]
{{- end }}
{{- if .Values.requests.tkestack }}
tencent.com/vcuda-core:
  others: [tencent.com/vcuda-memory]
{{- end }}
{{- end }}

{{/* JSON, after renaming: `counts`, `amounts`, and `countOf` each amount that implies one. */}}
{{- define "aliquot.resources" -}}
{{- $rename := .Values.requests.rename | default dict }}
{{- $counts := list }}
{{- $amounts := list }}
{{- $countOf := dict }}
{{- range $stock, $dialect := include "aliquot.stockDialects" . | fromYaml }}
  {{- $count := get $rename $stock | default $stock }}
  {{- $counts = append $counts $count }}
  {{- range $dialect.implying }}
    {{- $_ := set $countOf (get $rename . | default .) $count }}
  {{- end }}
  {{- range concat ($dialect.implying | default list) ($dialect.others | default list) }}
    {{- $amounts = append $amounts (get $rename . | default .) }}
  {{- end }}
{{- end }}
{{- dict "counts" $counts "amounts" $amounts "countOf" $countOf | toJson }}
{{- end }}

{{/* CEL: whether a pod spec asks for anything of ours. It takes the chart's root and the spec's path. */}}
{{- define "aliquot.asksForGpus" -}}
{{- $resources := include "aliquot.resources" (first .) | fromJson }}
{{- $spec := last . -}}
[{{ $spec }}.?containers.orValue([]), {{ $spec }}.?initContainers.orValue([])].exists(list, list.exists(container,
  container.?resources.?limits.orValue({}).exists(name,
    (name in {{ concat $resources.counts $resources.amounts | toJson }}
      || name.startsWith("nvidia.com/mig-") || name.startsWith("amd.com/") && name.contains("px_nps"))
    && container.resources.limits[name] != "0")))
{{- end }}

{{/* A CEL string: a pattern for every key that we read, and for the slips that get a warning. */}}
{{- define "aliquot.looksLikeGpus" -}}
{{- $words := list "gpu" "cuda" "nvid" "amd" "hami" "volcano" "aliquot" }}
{{- range $_, $name := .Values.requests.rename }}
  {{- $words = append $words (splitList "/" $name | last) }}
{{- end }}
{{- printf "(?i)%s" (join "|" $words) | quote }}
{{- end }}
