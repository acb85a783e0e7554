{{- /* With no cluster to ask, Helm 4 lists this API whatever the version. */ -}}
{{- if and (.Capabilities.APIVersions.Has "resource.k8s.io/v1") (semverCompare ">=1.34-0" .Capabilities.KubeVersion.Version) }}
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
