// Totals as ends, and links from the end that began a connection to the other.

import type { Links, Total } from "../answers";
import type { Pair } from "../ask";
import { text } from "../format";

export interface End {
  id: string;
  kind: "workload" | "service" | "outside" | "host" | "namespace" | "more";
  name: string;
  /** What it is, in a word or two. */
  about: string;
  namespace?: string;
  /** The filters that select it. */
  subject: Pair[];
  /** What has been folded into it. */
  members?: Sized[];
}

export interface Amount {
  bytes: number;
  connections: number;
  /** Connections that were refused, or got no reply. */
  failed: number;
}

export type Sized = End & Amount;

export interface Link extends Amount {
  from: End;
  to: End;
  /** The Service through which `to` was reached, as `namespace/name`. */
  service: string;
  /** Such as `5432/tcp`, if the totals have ports. */
  port: string;
}

export interface Graph {
  ends: Sized[];
  links: Link[];
}

type Profile = [kind: string, namespace: string, name: string, workloadKind: string, labels: unknown, service: string];

export function fullName(end: End): string {
  return text(
    end.namespace && end.kind !== "namespace" && end.kind !== "more" ? `${end.namespace}/${end.name}` : end.name,
  );
}

function end(kind: End["kind"], name: string, about: string, subject: Pair[], namespace?: string): End {
  return { id: JSON.stringify([kind, namespace, name, about]), kind, name, about, subject, namespace };
}

function serviceEnd(service: string): End {
  const [namespace, name = ""] = service.split("/");
  return end("service", name, "Service", [["service", service]], namespace);
}

/** `total` is given for the peer, whose address and DNS name it has. One of the rest may have lost its name. */
function endOf([kind, namespace, name, workloadKind, , service]: Profile, total?: Total, isRest = false): End {
  const qualified = namespace ? `${namespace}/${name}` : name;
  if (workloadKind && name)
    return end("workload", name, workloadKind, [["workload", qualified]], namespace || undefined);
  if (kind === "pod" && name) return end("workload", name, "Pod", [["pod", qualified]], namespace || undefined);
  if (kind === "pod" && namespace) return end("workload", "*", "not yours to see", [["namespace", namespace]], namespace);
  if (kind === "service") return serviceEnd(service || qualified);
  if ((kind === "unit" || kind === "container") && name)
    return end("host", name.replace(/\.service$/, ""), kind, [[kind, name]], namespace || undefined);
  if (kind === "process") return end("host", "Processes", "on the node", [["kind", kind]]);
  const address = total?.peer_network?.includes("-ipv") ? undefined : total?.peer_network;
  if (name) return end(kind === "range" ? "outside" : "host", name, kind, [["kind", kind]]);
  if (kind === "external" && total?.dns) return end("outside", total.dns, "outside", [["fqdn", total.dns]]);
  if (address) return end("outside", address, kind === "external" ? "outside" : "not named", [["ip", address]]);
  if (kind !== "external") return end("host", "Unknown", "not named", [["kind", kind]]);
  if (isRest && total?.direction !== "in") return end("outside", "Others", "outside", [["kind", kind]]);
  const scope = total?.peer_network?.startsWith("private") ? "Private network" : "Internet";
  const about = total?.direction === "in" || !total ? "clients" : "no DNS name";
  return end("outside", scope, about, [
    ["kind", kind],
    ["not-fqdn", "*"],
  ]);
}

/** What is in no link. */
export function overflowOf({ totals, rest }: Links): Total | undefined {
  return [...totals, ...rest].find((total) => total.overflow);
}

export function linksOf({ totals, rest }: Links): Link[] {
  const links = [...totals, ...rest].flatMap((total, place): Link[] => {
    if (!total.profile || !total.peer_profile) return [];
    const [ours, theirs] = [JSON.parse(total.profile) as Profile, JSON.parse(total.peer_profile) as Profile];
    const [owner, peer] = [endOf(ours), endOf(theirs, total, place >= totals.length)];
    // Where nobody saw who began, both ends' records must still agree on a way.
    const isInbound =
      total.direction === "in" || (total.direction === "unknown" && peer.kind === owner.kind && peer.id < owner.id);
    const [from, to, service] = isInbound ? [peer, owner, ours[5]] : [owner, peer, theirs[5]];
    const { bytes, connections } = total;
    const port = [total.port, total.proto].filter((part) => part !== undefined).join("/");
    return [{ from, to, service, port, bytes, connections, failed: total.outcome === "established" ? 0 : connections }];
  });
  return merged(links);
}

function add(sum: Amount, more: Amount): void {
  sum.bytes += more.bytes;
  sum.connections += more.connections;
  sum.failed += more.failed;
}

export function totalOf(parts: Amount[]): Amount {
  const sum = { bytes: 0, connections: 0, failed: 0 };
  for (const part of parts) add(sum, part);
  return sum;
}

/** One link for each pair of ends and port, the largest first. */
export function merged(links: Link[]): Link[] {
  const found = new Map<string, Link>();
  for (const link of links) {
    const key = link.from.id + link.to.id + link.port;
    const known = found.get(key);
    if (!known) found.set(key, { ...link });
    else {
      add(known, link);
      known.service ||= link.service;
    }
  }
  return [...found.values()].sort((a, b) => b.bytes - a.bytes);
}

/** A Service in front of several workloads is an end of its own. Any other is named on its workload. */
export function throughServices(links: Link[]): Link[] {
  const backends = new Map<string, Set<string>>();
  for (const { service, to } of links) backends.set(service, (backends.get(service) ?? new Set<string>()).add(to.id));
  const parts = links.flatMap((link): Link[] => {
    if (!link.service || link.to.kind === "service" || backends.get(link.service)?.size === 1) return [link];
    const service = serviceEnd(link.service);
    return [
      { ...link, to: service, service: "" },
      { ...link, from: service, service: "" },
    ];
  });
  return merged(parts);
}

/** The largest ends first. A link from an end to itself adds to its size, and is not drawn. */
export function graphOf(links: Link[]): Graph {
  const ends = new Map<string, Sized>();
  for (const link of links) {
    // What passes through a Service is in two of its links.
    for (const each of link.from.id === link.to.id || link.from.kind === "service" ? [link.to] : [link.from, link.to]) {
      const known = ends.get(each.id) ?? { ...each, ...totalOf([]) };
      add(known, link);
      ends.set(each.id, known);
    }
  }
  for (const { from } of links) if (!ends.has(from.id)) ends.set(from.id, { ...from, ...totalOf([]) });
  return {
    ends: [...ends.values()].sort((a, b) => b.bytes - a.bytes),
    links: links.filter((link) => link.from.id !== link.to.id),
  };
}

/** The filters for the connections that one end began to the other, as nearly as filters can say that. */
export function subjectOf({ from, to }: Link): Pair[] {
  const sided = (side: string, sidedKeys: string[], { subject }: End): Pair[] =>
    subject.map(([key, value]) => [sidedKeys.includes(key) ? `${side}-${key}` : key, value]);
  const both = ["namespace", "workload", "pod", "ip"];
  return [...sided("from", both, from), ...sided("to", [...both, "service", "fqdn"], to)];
}
