{{- if include "aliquot.hasDra" . }}
{{- $it := "device.attributes['gpu.aliquot.dev']" }}
{{- range $class, $test := dict
  "nvidia" (printf "%s.vendor == 'nvidia' && !%s.mig" $it $it)
  "mig" (printf "%s.mig" $it)
  "amd" (printf "%s.vendor == 'amd'" $it) }}
---
apiVersion: resource.k8s.io/v1
kind: DeviceClass
metadata:
  name: {{ $class }}.aliquot.dev
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
spec:
  selectors:
    - cel:
        expression: {{ printf "device.driver == 'gpu.aliquot.dev' && %s" $test | quote }}
{{- end }}
{{- end }}
