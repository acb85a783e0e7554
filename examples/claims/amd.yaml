# A quarter of an AMD GPU.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: rocm
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: amd.aliquot.dev
          capacity:
            requests: {memory: 16Gi, compute: 25}
---
apiVersion: v1
kind: Pod
metadata:
  name: rocm
spec:
  resourceClaims:
    - {name: gpu, resourceClaimName: rocm}
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        claims: [{name: gpu}]
