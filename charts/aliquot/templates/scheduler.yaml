{{- $name := printf "%s-scheduler" .Release.Name -}}
{{- $profiles := include "aliquot.profiles" . | fromJsonArray -}}
{{- /* Argo CD may give a version with no patch number. */ -}}
{{- $cluster := semver .Capabilities.KubeVersion.Version -}}
{{- $tag := .Values.scheduler.kubeSchedulerImage.tag | default (printf "v%d.%d.%d" $cluster.Major $cluster.Minor $cluster.Patch) -}}
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
data:
  config.yaml: |
    apiVersion: kubescheduler.config.k8s.io/v1
    kind: KubeSchedulerConfiguration
    clientConnection:
      qps: 200
      burst: 400
    # A pod that is cut off from its kubelet runs on beside its replacement.
    leaderElection: {leaderElect: true, resourceNamespace: {{ .Release.Namespace }}, resourceName: {{ $name }}}
    # The extender sees only the nodes that are sampled, and the one with room may be any of them.
    percentageOfNodesToScore: 100
    {{- $minor := regexFind "[0-9]+\\.[0-9]+" (toString $tag) | default .Capabilities.KubeVersion.Version }}
    # From 1.33, pods in backoff are tried whenever no other waits, so a long one only lets new pods go
    # first. An error is waited out, and only from 1.34 does its backoff start short again.
    podMaxBackoffSeconds: {{ semverCompare ">=1.34-0" $minor | ternary 600 (semverCompare ">=1.33-0" $minor | ternary 30 2) }}
    profiles:
      {{- range $profiles }}
      - schedulerName: {{ . }}
        plugins:
          {{- if eq . "aliquot-claims" }}
          # The extender allocates these pods' claims.
          multiPoint:
            disabled: [{name: DynamicResources}]
          {{- end }}
          # One point of a pod's own preferences outweighs the extender's whole range, and one
          # step of that outweighs all the other scores.
          score:
            enabled:
              - {name: NodeAffinity, weight: 10000}
              - {name: InterPodAffinity, weight: 10000}
              - {name: PodTopologySpread, weight: 10000}
              - {name: TaintToleration, weight: 15000}
        pluginConfig:
          - name: NodeResourcesFit
            args: {ignoredResources: {{ (include "aliquot.resources" $ | fromJson).amounts | toJson }}}
          # Replicas are spread only if they ask to be.
          - name: PodTopologySpread
            args: {defaultingType: List}
      {{- end }}
    # It is asked about every pod, as no list could name all the MIG profiles.
    extenders:
      - urlPrefix: http://127.0.0.1:8780
        filterVerb: filter
        prioritizeVerb: prioritize
        weight: 40
        preemptVerb: preempt
        bindVerb: bind
        nodeCacheCapable: true
        httpTimeout: 30s
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  replicas: {{ .Values.scheduler.replicas }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels: {{- include "aliquot.labels" . | nindent 6 }}
      app.kubernetes.io/component: scheduler
  template:
    metadata: {{- include "aliquot.podMetadata" (list . .Values.scheduler "scheduler") | nindent 6 }}
    spec:
      {{- include "aliquot.replicaPod" (list . "scheduler") | nindent 6 }}
      containers:
        - {{ include "aliquot.replicaContainer" . | indent 10 | trim }}
          args:
            - scheduler
            - --name={{ .Release.Name }}
            - --namespace={{ .Release.Namespace }}
            - --lease={{ $name }}
          ports:
            - {name: webhook, containerPort: 8443}
            - {name: metrics, containerPort: 9395}
        - name: kube-scheduler
          image: "{{ .Values.scheduler.kubeSchedulerImage.repository }}:{{ $tag }}"
          command: [kube-scheduler, --config=/etc/aliquot/config.yaml, --authentication-skip-lookup]
          # Through the other container: with that one dead, this one must not keep the lease.
          livenessProbe:
            httpGet: {path: /healthz/kube-scheduler, port: 8443, scheme: HTTPS}
            initialDelaySeconds: 20
            periodSeconds: 5
            timeoutSeconds: 5
          resources: {{ toJson .Values.scheduler.resources }}
          securityContext: {{ include "aliquot.confined" . }}
          terminationMessagePolicy: FallbackToLogsOnError
          volumeMounts:
            - {name: config, mountPath: /etc/aliquot, readOnly: true}
      volumes:
        - name: config
          configMap: {name: {{ $name }}}
---
# `aliquot defrag --apply` and the scheduler fill in its data, so an upgrade leaves that alone.
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-defrag
  labels: {{- include "aliquot.labels" . | nindent 4 }}
---
apiVersion: coordination.k8s.io/v1
kind: Lease
metadata:
  name: {{ $name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
---
{{ include "aliquot.replicaBudget" (list . "scheduler") }}
