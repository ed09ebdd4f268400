// Written by crates/page/tests/types.rs from the record's columns. Do not edit.

export interface Party {
  kind: string;
  namespace?: string;
  name?: string;
  uid?: string;
  container?: string;
  runtime?: string;
  workload?: string;
  workload_kind?: string;
  service?: string;
  service_namespace?: string;
  zone?: string;
  region?: string;
  host_network?: true;
  served_by_pods?: true;
  image?: string;
  pid?: number;
  process?: string;
  node?: string;
  watched?: true;
  user?: string;
  exe?: string;
}

export interface Flow {
  id: string;
  start: string;
  end?: string;
  cluster?: string;
  node: string;
  proto: string;
  direction: string;
  outcome: string;
  owner: Party;
  local: string;
  remote: string;
  outside?: string;
  backend?: string;
  origin?: string;
  peer: Party;
  dns?: string;
  tx_bytes?: number;
  rx_bytes?: number;
  tx_packets?: number;
  rx_packets?: number;
  unresolved?: true;
  peer_unresolved?: true;
  outside_unknown?: true;
  backend_unknown?: true;
  tunnel?: true;
  summary?: true;
  connect_us?: number;
  rtt_us?: number;
  response_us?: number;
  ended_by?: string;
  failed?: true;
  sni?: string;
  dns_query?: string;
  dns_error?: string;
  retransmits?: number;
}
