image:
  # Where you pushed the image that `cargo xtask image` built. Required.
  repository: ""
  # The chart's appVersion if empty.
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []

# How each card is offered. docs/cards.md has every key. A change needs no restart.
gpus:
  # How MIG instances are offered: mixed, single or none, as in NVIDIA's device plugin.
  migStrategy: mixed
  # How AMD partitions are offered: single or mixed, as in AMD's device plugin.
  amdStrategy: single
  # false leaves the NVIDIA and AMD labels to another program.
  vendorLabels: true
  # ignoredXids: [...] replaces the list of NVIDIA error codes that do not make a card unhealthy.
  # Pods of these namespaces are not held to their shares. It is the only way to lift a cap.
  uncappedNamespaces: []
  # noBurstNamespaces: [...] keeps their pods from borrowing memory beyond their shares. "*" stands for all.
  # hardComputeCap: true keeps every share within the compute that it asked for, even on an idle card.
  # Rules for all nodes, such as {indexes: [0], mode: whole}. A later rule wins.
  cards: []
  # Overrides for some nodes, such as {selector: {pool: dev}, cards: [{slots: 20}]}.
  nodes: []

# How pods ask for GPUs. docs/requests.md has every resource.
requests:
  # false leaves Volcano vGPU's or tkestack's resources to another program.
  volcano: true
  tkestack: true
  # Other names for resources, such as {nvidia.com/gpumem: example.com/gpumem}.
  rename: {}
  # The MiB in one unit of a memory resource, such as {volcano.sh/vgpu-memory: 10}.
  memoryFactors: {}
  # As in HAMi: the MiB for a container that asks for nvidia.com/gpu and no memory. 0 is the whole card.
  defaultMemory: 0
  # The percent of compute for a container that has part of a GPU's memory and no nvidia.com/gpucores.
  defaultCores: 0

placement:
  # binpack or spread, for pods that name no policy. Empty means the headroom policy, which packs tighter.
  nodePolicy: ""
  cardPolicy: ""
  # Also place the pods that ask for no GPU, so that they do not use up the CPU and memory
  # that GPU pods need. See docs/packing.md.
  podsWithoutGpus: false

# See docs/teams.md.
teams:
  # The node labels by which a gang's members are kept together, the closest first.
  gangTopology: [nvidia.com/gpu.clique, topology.kubernetes.io/zone]
  # Once a pod or gang has waited this long, freed room is kept for it. With 0, none is.
  keepRoomAfterSeconds: 3600
  # How many pods the scheduler may move by itself, so that waiting pods can start.
  movesPerHour: 0

nvidia:
  # The RuntimeClass for NVIDIA pods that name none, while it exists. Needed only where containerd
  # has CDI off and NVIDIA's runtime is not the default one.
  runtimeClassName: ""
  # The driver's root on the hosts, if it is not /, the GPU Operator's or GKE's.
  driverRoot: ""
  # Marks the pods that the GPU Operator's driver upgrade would fail to evict. It is also on
  # if the cluster has the Operator at the install or upgrade.
  gpuOperator: false
  # Sets NVIDIA_VISIBLE_DEVICES=void in each container that asks for no GPU. Otherwise NVIDIA's
  # runtime would give every card to any container with a CUDA image.
  hideFromOtherPods: true
  # The pods of these namespaces keep their own NVIDIA_VISIBLE_DEVICES, as do privileged pods.
  monitorNamespaces: [kube-system, gpu-operator]

# For Cluster Autoscaler and Karpenter. See docs/autoscaling.md.
autoscaling:
  # Annotates each node that has GPU pods, so that neither removes it.
  protectNodes: true
  # The pools that grow for waiting GPU pods. With none, Aliquot makes no stand-in pods. For example:
  # - name: a100
  #   nodeSelector: {node.kubernetes.io/instance-type: p4d.24xlarge}
  #   cpu: 95
  #   memory: 1100Gi
  #   gpus: [{product: NVIDIA A100-SXM4-40GB, memory: 40Gi, count: 8}]
  pools: []

# For both pods on each node: the agent, and the device plugin.
agent:
  # On a node with no GPU the agent idles, so a selector is optional.
  nodeSelector: {}
  tolerations:
    - operator: Exists
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: system-node-critical
  # No memory limit is set, because usage grows with the number of cards and pods.
  resources:
    requests: {cpu: 10m, memory: 32Mi}
  # The container runtime's socket on the hosts, if it is in none of the usual places.
  runtimeSocket: ""

scheduler:
  # Every replica admits pods. The leader places them, and another replica takes over if it dies.
  replicas: 2
  kubeSchedulerImage:
    repository: registry.k8s.io/kube-scheduler
    # The cluster's own version if empty.
    tag: ""
  # Also place the pods that are waiting for `hami-scheduler`. Do not set it while HAMi's scheduler runs.
  serveHamiSchedulerName: false
  # These five are also the inspector's.
  nodeSelector: {}
  tolerations: []
  affinity: {}
  podAnnotations: {}
  podLabels: {}
  priorityClassName: system-cluster-critical
  # For each of the pod's two containers.
  resources:
    requests: {cpu: 50m, memory: 64Mi}

# The pod that answers `top`, `explain` and the page. Without it they list the whole cluster
# themselves, which tenants may not.
inspector:
  enabled: true
  # Who may ask it. Each sees only the pods that Kubernetes lets them list.
  groups: [system:authenticated]
  # It keeps every pod of the cluster in memory.
  resources:
    requests: {cpu: 10m, memory: 64Mi}

metrics:
  # Also publish the metrics under the names that HAMi's dashboards use.
  hamiNames: false
  # A ServiceMonitor, and a PrometheusRule with files/rules.yaml, for the Prometheus Operator.
  serviceMonitor: false
  rules: false
  # The labels by which your Prometheus selects those two objects, such as
  # {release: kube-prometheus-stack}.
  labels: {}
  # A ConfigMap with files/dashboard.json, labelled for Grafana's sidecar.
  dashboard: false

volcanoExtender:
  # A Service that tells Volcano's scheduler which nodes have room. See docs/migration/volcano.md.
  enabled: false

webhook:
  # The namespaces whose pods Aliquot handles. Empty means all. Pods of other namespaces are not
  # sent to Aliquot's scheduler, and the cards are not hidden from them.
  namespaceSelector: {}
  # For an API server that can reach the nodes and not the pods, as on EKS with an overlay network.
  # The webhook then runs in pods of its own, on this port of their nodes.
  hostNetwork: false
  hostPort: 9397
