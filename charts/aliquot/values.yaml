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
  # hardComputeCap: true holds every share that has compute to it, also on a card that is otherwise idle.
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
  # As in HAMi: the MiB for a container that asks for nvidia.com/gpu and no memory. 0 is the whole card.
  defaultMemory: 0
  # The percent for a container that has part of a card's memory, and no nvidia.com/gpucores.
  defaultCores: 0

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
  # Sets NVIDIA_VISIBLE_DEVICES=void in each container that asks for no GPU. Where NVIDIA's runtime
  # runs it, a CUDA image would else get every card.
  hideFromOtherPods: true
  # The pods of these namespaces keep their own value, as do privileged pods.
  monitorNamespaces: [kube-system, gpu-operator]

# For both pods on each node: the agent, and the device plugin.
agent:
  # On a node with no GPU the agent idles, so a selector is optional.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  priorityClassName: system-node-critical
  # No daemon has a limit: the memory of each grows with what it serves.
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
  # The pods of other namespaces are not routed to Aliquot, and the cards are not hidden from them.
  namespaceSelector: {}
