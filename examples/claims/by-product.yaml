# A whole A100 of at least 40 GiB.
apiVersion: resource.k8s.io/v1
kind: ResourceClaim
metadata:
  name: trainer
spec:
  devices:
    requests:
      - name: gpu
        exactly:
          deviceClassName: nvidia.aliquot.dev
          selectors:
            - cel:
                expression: >-
                  device.attributes["gpu.aliquot.dev"].product.contains("A100") &&
                  device.capacity["gpu.aliquot.dev"].memory.compareTo(quantity("40Gi")) >= 0
---
apiVersion: v1
kind: Pod
metadata:
  name: trainer
spec:
  resourceClaims:
    - {name: gpu, resourceClaimName: trainer}
  containers:
    - name: main
      image: busybox:1.37
      command: [sleep, inf]
      resources:
        claims: [{name: gpu}]
