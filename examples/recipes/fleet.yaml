# For `aliquot plan` only: the nodes that these recipes are tried on.
apiVersion: aliquot.dev/v1
kind: Fleet
nodes:
  - name: ash
    labels: {topology.kubernetes.io/zone: east}
    gpus:
      - {product: NVIDIA A10, memory: 24000Mi, count: 4}
  - name: birch
    labels: {topology.kubernetes.io/zone: west}
    gpus:
      - {product: NVIDIA A100-SXM4-80GB, memory: 80Gi, numa: 0}
      - {product: NVIDIA A100-SXM4-80GB, memory: 80Gi, numa: 1, count: 3}
  - name: cedar
    labels: {topology.kubernetes.io/zone: west}
    gpus:
      - {product: NVIDIA H100 80GB HBM3, mode: mig, count: 2}
