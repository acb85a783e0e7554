{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name -}}
{{- $countOf := (include "aliquot.resources" . | fromJson).countOf -}}
{{- /* The constraints are compared whole, so a default that is left out would show as drift. */ -}}
{{- define "aliquot.matchDefaults" -}}
matchPolicy: Equivalent
namespaceSelector: {{ . | default dict | toJson }}
objectSelector: {}
{{- end -}}
# Each policy that matches a write costs the API server a copy of the pod, so only this one sees updates.
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-assignments
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "aliquot.matchDefaults" dict | nindent 4 }}
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status, pods/binding, bindings], scope: "*"}
  matchConditions:
    - name: not-the-scheduler
      expression: request.userInfo.username != "{{ $account }}-scheduler"
  variables:
    # Its mutex policy is read from the pod as it is now.
    - name: isAdopted
      expression: >-
        !oldObject.metadata.?annotations[?"aliquot.dev/assignment"].hasValue()
        && oldObject.?status.?phase.orValue("Pending") != "Pending"
  validations:
    - expression: >-
        object.metadata.?annotations[?"aliquot.dev/assignment"] ==
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?"aliquot.dev/assignment"])
      message: only Aliquot's scheduler may write the annotation aliquot.dev/assignment; leave it as it is
    # A pod that a peer placed is booked by them. The peers themselves may all patch nodes.
    - expression: >-
        oldObject == null || !has(oldObject.spec.nodeName) ||
        [object, oldObject].all(pod, pod.metadata.?annotations.orValue({}).all(key,
          !(key in ["hami.io/vgpu-devices-allocated", "hami.io/amd-devices-allocated", "volcano.sh/vgpu-ids-new", "volcano.sh/gpu-index"]
            || key.startsWith("tencent.com/predicate-gpu-idx-") || key == "hami.io/gpu-scheduler-policy" && variables.isAdopted)
          || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key])) ||
        authorizer.group("").resource("nodes").check("patch").allowed()
      message: the annotation says which GPUs the pod holds; leave it as it is
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-pods
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "aliquot.matchDefaults" .Values.webhook.namespaceSelector | nindent 4 }}
    resourceRules:
      - {operations: [CREATE], apiGroups: [""], apiVersions: [v1], resources: [pods], scope: "*"}
  variables:
    - name: countOf
      expression: {{ toJson $countOf | quote }}
  validations:
    # The webhook adds the count. A pod that has opted out of it would run with no card.
    - expression: >-
        [object.spec.containers, object.spec.?initContainers.orValue([])].all(list, list.all(container,
          [container.?resources.?limits.orValue({})].all(limits, limits.all(name,
            !(name in variables.countOf) || limits[name] == "0" || variables.countOf[name] in limits))))
      message: a container has a GPU amount and no count; add the number of cards to its limits
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-agents
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "aliquot.matchDefaults" dict | nindent 4 }}
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status], scope: "*"}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == "{{ $account }}-agent"
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
        && object.spec == oldObject.spec
      message: an Aliquot agent may change only the metadata and status of its own Node
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-slices
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "aliquot.matchDefaults" dict | nindent 4 }}
    resourceRules:
      - {operations: [CREATE, UPDATE, DELETE], apiGroups: [resource.k8s.io], apiVersions: [v1], resources: [resourceslices], scope: "*"}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == "{{ $account }}-agent"
  variables:
    - name: spec
      expression: "(object == null ? oldObject : object).spec"
  validations:
    - expression: >-
        variables.spec.driver == "gpu.aliquot.dev" && variables.spec.pool.name == variables.spec.?nodeName.orValue("")
        && variables.spec.pool.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
      message: an Aliquot agent may change only its own ResourceSlices
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-protection
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    {{- include "aliquot.matchDefaults" dict | nindent 4 }}
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes], scope: "*"}
  matchConditions:
    - name: the-scheduler
      expression: request.userInfo.username == "{{ $account }}-scheduler"
  validations:
    - expression: >-
        object.spec == oldObject.spec && object.metadata.?labels == oldObject.metadata.?labels
        && object.metadata.?ownerReferences == oldObject.metadata.?ownerReferences
        && object.metadata.?finalizers == oldObject.metadata.?finalizers
        && [object, oldObject].all(node, node.metadata.?annotations.orValue({}).all(key,
          key in ["cluster-autoscaler.kubernetes.io/scale-down-disabled", "karpenter.sh/do-not-disrupt", "aliquot.dev/protection"]
          || object.metadata.?annotations[?key] == oldObject.metadata.?annotations[?key]))
      message: Aliquot's scheduler may change only the annotations that keep autoscalers off a Node
{{- range list "assignments" "pods" "agents" "slices" "protection" }}
---
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicyBinding
metadata:
  name: {{ $.Release.Name }}-{{ . }}
  labels: {{- include "aliquot.labels" $ | nindent 4 }}
spec:
  policyName: {{ $.Release.Name }}-{{ . }}
  validationActions: [Deny]
{{- end }}
