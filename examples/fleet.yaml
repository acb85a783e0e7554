# For `aliquot plan` only: the demo's node, which machines/workstation.json simulates.
apiVersion: aliquot.dev/v1
kind: Fleet
nodes:
  - name: ash
    gpus:
      - {product: NVIDIA A100-PCIE-40GB, memory: 40Gi, count: 2}
      - {product: AMD Instinct MI210, memory: 65520Mi, vendor: amd}
