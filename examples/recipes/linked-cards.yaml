# Two whole GPUs. Aliquot picks the node's best-linked pair. With numa-bind, the pod stays pending
# rather than take cards on different NUMA nodes.
apiVersion: v1
kind: Pod
metadata:
  name: linked
  annotations:
    nvidia.com/numa-bind: "true"
    nvidia.com/use-gputype: A100
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpu: 2
