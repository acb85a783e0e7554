{{- $account := printf "system:serviceaccount:%s:%s" .Release.Namespace .Release.Name -}}
{{- $countOf := (include "aliquot.resources" . | fromJson).countOf -}}
apiVersion: admissionregistration.k8s.io/v1
kind: ValidatingAdmissionPolicy
metadata:
  name: {{ .Release.Name }}-assignments
  labels: {{- include "aliquot.labels" . | nindent 4 }}
spec:
  matchConstraints:
    resourceRules:
      - {operations: [CREATE, UPDATE], apiGroups: [""], apiVersions: [v1], resources: [pods, pods/status, pods/binding, bindings]}
  matchConditions:
    - name: not-the-scheduler
      expression: request.userInfo.username != "{{ $account }}-scheduler"
  variables:
    - name: countOf
      expression: {{ toJson $countOf | quote }}
  validations:
    - expression: >-
        object.metadata.?annotations[?"aliquot.dev/assignment"] ==
        (oldObject == null ? optional.none() : oldObject.metadata.?annotations[?"aliquot.dev/assignment"])
      message: only Aliquot's scheduler may write the annotation aliquot.dev/assignment; leave it as it is
    # The webhook adds the count. A pod that is out of its reach would run with no card.
    - expression: >-
        request.operation != "CREATE" || request.kind.kind != "Pod" ||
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
    resourceRules:
      - {operations: [UPDATE], apiGroups: [""], apiVersions: [v1], resources: [nodes, nodes/status]}
  matchConditions:
    - name: an-agent
      expression: request.userInfo.username == "{{ $account }}-agent"
  validations:
    - expression: >-
        object.metadata.name in request.userInfo.?extra[?"authentication.kubernetes.io/node-name"].orValue([])
        && object.spec == oldObject.spec
      message: an Aliquot agent may change only the metadata and status of its own Node
{{- range list "assignments" "agents" }}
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
