# Each replica has 8 GiB and 30 % of one GPU. Unlike in a pod's limits, memory has a unit here.
apiVersion: resource.k8s.io/v1
kind: ResourceClaimTemplate
metadata:
  name: share
spec:
  spec:
    devices:
      requests:
        - name: gpu
          exactly:
            deviceClassName: nvidia.aliquot.dev
            capacity:
              requests: {memory: 8Gi, compute: 30}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: inference
spec:
  replicas: 2
  selector:
    matchLabels: {app: inference}
  template:
    metadata:
      labels: {app: inference}
    spec:
      resourceClaims:
        - {name: gpu, resourceClaimTemplateName: share}
      containers:
        - name: main
          image: busybox:1.37
          command: [sleep, inf]
          resources:
            claims: [{name: gpu}]
