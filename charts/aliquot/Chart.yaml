apiVersion: v2
name: aliquot
description: Labels NVIDIA and AMD nodes, places pods on whole or fractional GPUs, and hands the cards to containers
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.31.0-0"
