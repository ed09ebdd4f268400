apiVersion: v2
name: podwire
description: Names and counts every connection in a cluster.
version: 0.1.0
appVersion: 0.1.0
# From here on a pod's token names its node, which the hub goes by.
kubeVersion: ">=1.30.0-0"
