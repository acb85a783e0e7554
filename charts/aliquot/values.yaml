image:
  # Where you pushed the image that `cargo xtask image` built. Required.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How each card is offered. docs/cards.md has every key. A change needs no restart.
gpus:
  # mixed, single or none, as for NVIDIA's device plugin.
  migStrategy: mixed
  # single or mixed, as for AMD's.
  amdStrategy: single
  # false leaves the NVIDIA and AMD labels to another program.
  vendorLabels: true
  # ignoredXids: [...] replaces the list of the Xids that say nothing of a card's health.
  # Pods of these namespaces are not held to their shares. It is the only way to lift a cap.
  uncappedNamespaces: []
  # Rules for all nodes, such as {indexes: [0], mode: whole}. A later one wins.
  cards: []
  # Overrides, such as {selector: {pool: dev}, cards: [{slots: 20}]}.
  nodes: []

# How pods ask. docs/requests.md has every resource.
requests:
  # false leaves that peer's resources to another program.
  volcano: true
  tkestack: true
  # Other names for resources, such as {nvidia.com/gpumem: example.com/gpumem}.
  rename: {}
  # The MiB in one unit of a memory resource, such as {volcano.sh/vgpu-memory: 10}.
  memoryFactors: {}

placement:
  # binpack or spread, for pods that name no policy. Empty is headroom, which packs tighter.
  nodePolicy: ""
  cardPolicy: ""
  # Also place the pods that ask for no GPU, so that they strand fewer cards. See docs/packing.md.
  podsWithoutGpus: false

nvidia:
  # Given to NVIDIA pods that name none. Needed only where containerd has CDI off and NVIDIA's
  # runtime is not the default one.
  runtimeClassName: ""
  # The driver's root on the hosts, if it is neither / nor the GPU Operator's /run/nvidia/driver.
  # On GKE it is /home/kubernetes/bin/nvidia.
  driverRoot: ""

agent:
  # On a node with no GPU the agent idles, so a selector is optional.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  # Neither daemon has a limit: the memory of both grows with what they serve.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # The container runtime's socket on the hosts, if it is in none of the usual places.
  runtimeSocket: ""

scheduler:
  # Each admits pods. One places them, and another takes over when it dies.
  replicas: 2
  kubeSchedulerImage:
    repository: registry.k8s.io/kube-scheduler
    # The cluster's own version if empty.
    tag: ""
  # Also serve the pods that already wait for `hami-scheduler`. Never while HAMi's scheduler runs.
  serveHamiSchedulerName: false
  nodeSelector: {}
  tolerations: []
  priorityClassName: system-cluster-critical
  # For each of the pod's two containers.
  resources:
    requests: {cpu: 50m, memory: 64Mi}

metrics:
  # Also give them the names that HAMi's dashboards use.
  hamiNames: false
  # A ServiceMonitor, and a PrometheusRule with files/rules.yaml, for the Prometheus Operator.
  serviceMonitor: false
  rules: false
  # Those by which your Prometheus selects the two, such as {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap with files/dashboard.json, labelled for Grafana's sidecar.
  dashboard: false

volcanoExtender:
  # A Service that tells Volcano's scheduler which nodes have room. See docs/migration/volcano.md.
  enabled: false

webhook:
  # GPU pods of other namespaces are not routed to Aliquot.
  namespaceSelector: {}
