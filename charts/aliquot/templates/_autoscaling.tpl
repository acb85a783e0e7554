{{/* JSON. `helm upgrade --reuse-values` brings no new value, so each has its default here too. */}}
{{- define "aliquot.autoscaling" -}}
{{- $given := deepCopy (.Values.autoscaling | default dict) }}
{{- $pools := $given.pools | default list }}
{{- $names := list }}
{{- range $pools }}
  {{- if has .name $names }}{{ fail (printf "two of autoscaling.pools are named %s; give each a name of its own" .name) }}{{ end }}
  {{- $names = append $names .name }}
  {{- include "aliquot.checkPool" . }}
  {{- $_ := set . "cpu" (toString .cpu) }}
{{- end }}
{{- dict "protectNodes" (ne (toString $given.protectNodes) "false") "pools" $pools | toJson }}
{{- end }}

{{/* The schema could refuse these too, but only with a pattern for a message. */}}
{{- define "aliquot.checkPool" -}}
{{- $pool := printf "the pool %s of autoscaling.pools" .name }}
{{- $word := "[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?" }}
{{- range $key, $value := merge dict .nodeSelector (.labels | default dict) }}
  {{- if not (and (regexMatch (printf "^([-a-z0-9.]+/)?%s$" $word) $key) (regexMatch (printf "^(%s)?$" $word) $value)) }}
    {{- fail (printf "%s: %q: %q cannot be a label; write it as `kubectl get nodes --show-labels` does, with no spaces" $pool $key $value) }}
  {{- end }}
{{- end }}
{{- range prepend .gpus . }}
  {{- if not (regexMatch "^[1-9][0-9]*(\\.[0-9]+)?[MGT]i?$" (toString .memory)) }}
    {{- fail (printf "%s: the memory %v needs a unit that Kubernetes knows, as in 24000Mi or 80Gi" $pool .memory) }}
  {{- end }}
{{- end }}
{{- range .gpus }}
  {{- if and (not .vendor) (regexMatch "(?i)amd|instinct|radeon" .product) }}
    {{- fail (printf "%s: %s would be taken for NVIDIA's; add vendor: amd" $pool .product) }}
  {{- end }}
{{- end }}
{{- end }}
