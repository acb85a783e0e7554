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
    app.kubernetes.io/component: scheduler
  ports:
    - {name: webhook, port: 443, targetPort: webhook}
---
apiVersion: admissionregistration.k8s.io/v1
kind: MutatingWebhookConfiguration
metadata:
  name: {{ .Release.Name }}
  labels: {{- include "aliquot.labels" . | nindent 4 }}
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
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
    matchConditions:
      - name: asks-for-gpus
        expression: {{ include "aliquot.asksForGpus" (list . "object.spec") | quote }}
  {{- if .Values.placement.podsWithoutGpus }}
  - name: other-pods.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    # In an outage they go to the default scheduler, as they would without Aliquot.
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods]}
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
  {{- end }}
  # It changes nothing. It reports a mistake at `kubectl apply` rather than in a controller's events.
  - name: workloads.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [apps], apiVersions: [v1], resources: [deployments, statefulsets, daemonsets, replicasets]}
      - {operations: [CREATE, UPDATE], apiGroups: [batch], apiVersions: [v1], resources: [jobs, cronjobs]}
    matchConditions:
      - name: asks-for-gpus
        expression: {{ include "aliquot.asksForGpus" (list . "(has(object.spec.jobTemplate) ? object.spec.jobTemplate : object).spec.template.spec") | quote }}
  # It only warns, of a cap that is written in bytes.
  - name: quotas.aliquot.dev
    {{- toYaml $common | nindent 4 }}
    failurePolicy: Ignore
    timeoutSeconds: 3
    rules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [resourcequotas]}
    matchConditions:
      - name: caps-gpus
        expression: {{ printf "object.?spec.?hard.orValue({}).exists(key, %s.exists(name, key.endsWith(name)))" ((include "aliquot.resources" . | fromJson).amounts | toJson) | quote }}
