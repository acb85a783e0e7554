# With no memory or compute given, the pod gets a whole GPU to itself.
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        limits:
          nvidia.com/gpu: 1
