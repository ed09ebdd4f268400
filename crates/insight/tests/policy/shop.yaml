# What podwire saw the pods of shop do, and nothing else.
---
# For Deployment cart.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: podwire-cart
  namespace: shop
spec:
  podSelector:
    matchLabels:
      app: cart
  policyTypes: [Ingress, Egress]
  egress:
    # DNS to pod kube-system/coredns-1: 1 connection.
    - to:
        - podSelector:
            matchLabels:
              k8s-app: kube-dns
          namespaceSelector:
            matchLabels:
              kubernetes.io/metadata.name: kube-system
      ports:
        - {protocol: TCP, port: 53}
        - {protocol: UDP, port: 53}
    # To Deployment shop/web, behind the Service shop/storefront: 1 connection.
    - to:
        - podSelector:
            matchLabels:
              app: web
      ports:
        - {protocol: TCP, port: 8080}
    # To outside the cluster: 1 connection.
    # WARNING: a managed database or a load balancer changes its addresses. For one, allow its subnets.
    - to:
        - ipBlock:
            cidr: 203.0.113.5/32
      ports:
        - {protocol: TCP, port: 443}
---
# For Deployment web.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: podwire-web
  namespace: shop
spec:
  podSelector:
    matchLabels:
      app: web
  policyTypes: [Ingress, Egress]
  ingress:
    # From Deployment shop/cart: 1 connection.
    - from:
        - podSelector:
            matchLabels:
              app: cart
      ports:
        - {protocol: TCP, port: 8080}
    # From the internet: 40 connections.
    - from:
        - ipBlock:
            cidr: 0.0.0.0/0
            except: [10.0.0.0/8, 100.64.0.0/10, 169.254.0.0/16, 172.16.0.0/12, 192.168.0.0/16]
      ports:
        - {protocol: TCP, port: 8080}
  egress:
    # DNS to the unit dns.service: 1 connection.
    # No selector matches a node's network, so this goes by address: check it when nodes change.
    # Cilium matches no node by ipBlock, unless its policy-cidr-match-mode is nodes.
    - to:
        - ipBlock:
            cidr: 169.254.20.10/32
      ports:
        - {protocol: TCP, port: 53}
        - {protocol: UDP, port: 53}
    # To the hostNetwork pods of ops/exporter: 1 connection.
    # No selector matches a node's network, so this goes by address: check it when nodes change.
    # Cilium matches no node by ipBlock, unless its policy-cidr-match-mode is nodes.
    - to:
        - ipBlock:
            cidr: 192.168.0.2/32
      ports:
        - {protocol: TCP, port: 9100}
---
# Any other pod may do nothing. Apply this last, if at all.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: podwire-default-deny
  namespace: shop
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
