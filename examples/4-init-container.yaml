# warm-up and server never run at the same time, so the pod books 8000 MiB, not 14000.
# proxy gets no GPU.
apiVersion: v1
kind: Pod
metadata:
  name: serving
spec:
  initContainers:
    - name: warm-up
      image: busybox:1.37
      command: [cat, /etc/aliquot/limits]
      resources:
        limits:
          nvidia.com/gpumem: 8000
  containers:
    - name: proxy
      image: busybox:1.37
      command: [sleep, inf]
    - name: server
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpumem: 6000
