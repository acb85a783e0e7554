# The scheduler fills in the Secret's data and each caBundle, so an upgrade leaves them alone.
apiVersion: v1
kind: Secret
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  selector: {{- include "aliquot.labels" . | nindent 4 }}
    app.kubernetes.io/component: {{ ternary "webhook" "scheduler" (.Values.webhook.hostNetwork | default false) }}
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
  annotations:
    # AKS would edit the selectors, and Helm 4's next upgrade would conflict with that.
    admissions.enforcer/disabled: "true"
# Each rule has its default scope written out. A list of rules is compared whole, and would show as drift.
webhooks:
  {{- $optedIn := dict "key" "hami.io/webhook" "operator" "NotIn" "values" (list "ignore") }}
  {{- $namespaces := deepCopy (.Values.webhook.namespaceSelector | default dict) }}
  {{- $_ := set $namespaces "matchExpressions" (append ($namespaces.matchExpressions | default list) $optedIn) }}
  {{- $common := dict
    "admissionReviewVersions" (list "v1")
    "sideEffects" "None"
    "namespaceSelector" $namespaces
    "objectSelector" (dict "matchExpressions" (list $optedIn))
    "clientConfig" (dict "service" (dict "name" .Release.Name "namespace" .Release.Namespace "path" "/admit")) }}
  - name: pods.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    # Only GPU pods reach it, so an outage stops no other pod, and strands none at the wrong scheduler.
    failurePolicy: Fail
    # Another webhook may add a GPU container after this one has run.
    reinvocationPolicy: IfNeeded
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
    matchConditions:
      - name: asks-for-gpus
        expression: {{ include "aliquot.asksForGpus" (list . "object.spec") | quote }}
  {{- if include "aliquot.hasDra" . }}
  - name: claims.aliquot.dev
    {{- omit $common "clientConfig" | toYaml | nindent 4 }}
    clientConfig:
      service: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}, path: /route-claims}
    # Other drivers' pods reach it too. In an outage, kube-scheduler allocates all claims.
    failurePolicy: Ignore
    timeoutSeconds: 5
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
    matchConditions:
      - name: has-claims-and-no-gpu-limits
        expression: {{ printf "has(object.spec.resourceClaims) && !(%s)" (include "aliquot.asksForGpus" (list . "object.spec")) | quote }}
  {{- end }}
  # These are a gang's members with no GPU, such as its launcher, or with podsWithoutGpus all such pods.
  - name: other-pods.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    # In an outage they go to the default scheduler, as they would without Aliquot.
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
    matchConditions:
      - name: asks-for-no-gpus
        expression: {{ printf "!(%s)" (include "aliquot.asksForGpus" (list . "object.spec")) | quote }}
      # Aliquot must not wait for itself, or for what it runs on.
      - name: has-a-choice-of-nodes
        expression: >-
          !(request.namespace in ["kube-system", {{ quote .Release.Namespace }}]) && !has(object.spec.nodeName)
          && !object.metadata.?ownerReferences.orValue([]).exists(owner, owner.kind == "DaemonSet")
      # Two schedulers that allocate claims can give out the same device.
      - name: has-no-claims
        expression: "!has(object.spec.resourceClaims)"
      {{- if not .Values.placement.podsWithoutGpus }}
      - name: is-in-a-gang
        expression: >-
          has(object.spec.schedulingGroup) || has(object.spec.workloadRef)
          || [object.metadata.?annotations.orValue({}), object.metadata.?labels.orValue({})].exists(keys, keys.exists(key,
            key in ["aliquot.dev/gang", "aliquot.dev/gang-size", "scheduling.x-k8s.io/pod-group", "scheduling.k8s.io/group-name",
              "scheduling.volcano.sh/group-name", "scheduling.volcano.sh/group-min-member", "kueue.x-k8s.io/pod-group-name"]))
      {{- end }}
  {{- if ne (toString .Values.nvidia.hideFromOtherPods) "false" }}
  # It comes after the first, which may add a count. No label that a tenant can set opts out of it.
  - name: visible-devices.aliquot.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    namespaceSelector: {{ toJson .Values.webhook.namespaceSelector }}
    clientConfig:
      service: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}, path: /hide-cards}
    # An outage of Aliquot must stop no pod that has no GPU.
    failurePolicy: Ignore
    timeoutSeconds: 2
    reinvocationPolicy: IfNeeded
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods/ephemeralcontainers], scope: "*"}
    matchConditions:
      - name: is-no-monitor
        expression: {{ printf "!(request.namespace in %s)" (include "aliquot.monitorNamespaces" .) | quote }}
  {{- end }}
  {{- if or .Values.nvidia.gpuOperator (.Capabilities.APIVersions.Has "nvidia.com/v1/ClusterPolicy") }}
  - name: driver-users.aliquot.dev
    admissionReviewVersions: [v1]
    sideEffects: None
    namespaceSelector: {{ toJson .Values.webhook.namespaceSelector }}
    clientConfig:
      service: {name: {{ .Release.Name }}, namespace: {{ .Release.Namespace }}, path: /mark-driver-users}
    failurePolicy: Ignore
    timeoutSeconds: 3
    reinvocationPolicy: IfNeeded
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
    matchConditions:
      - name: may-use-gpus
        expression: {{ printf "has(object.spec.resourceClaims) || %s" (include "aliquot.asksForGpus" (list . "object.spec")) | quote }}
  {{- end }}
  # It changes nothing. It reports a mistake at `kubectl apply` rather than in a controller's events.
  - name: workloads.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, replicasets], scope: "*"}
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs], scope: "*"}
    matchConditions:
      - name: speaks-of-gpus
        {{- $pattern := include "aliquot.looksLikeGpus" . }}
        expression: >-
          [has(object.spec.jobTemplate) ? object.spec.jobTemplate : object].exists(job,
            [object, job, job.spec.template].exists(it, [it.?metadata.?annotations.orValue({}), it.?metadata.?labels.orValue({})].exists(keys,
              keys.exists(key, key.matches({{ $pattern }}))))
            || [job.spec.template.spec.?containers.orValue([]), job.spec.template.spec.?initContainers.orValue([])].exists(list,
              list.exists(it, [it.?resources.?limits.orValue({}), it.?resources.?requests.orValue({})].exists(keys,
                keys.exists(key, key.matches({{ $pattern }}))))))
  # It only warns, of a key that caps nothing and of a cap that is written in bytes.
  - name: quotas.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [resourcequotas], scope: "*"}
    matchConditions:
      - name: caps-gpus
        expression: {{ printf "object.?spec.?hard.orValue({}).exists(key, key.matches(%s))" $pattern | quote }}
