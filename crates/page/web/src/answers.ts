// What the server sends. Times are RFC 3339.

import type { Flow } from "./record";

export type { Flow, Party } from "./record";

export interface Session {
  source: "agent" | "hub" | "clickhouse" | "bucket" | "folder";
  live: boolean;
  /** From `--tz`. */
  zone: string | null;
  version: string;
}

export interface Gap {
  from: string;
  to: string;
  reason: string;
}

export interface Span {
  since: string;
  until: string;
}

export interface Covered extends Span {
  gaps: Gap[];
  /** The part of the time that has no gap. */
  share: number;
  /** A sentence, for a user who may not see every namespace. */
  scope: string | null;
}

export interface Total {
  bytes: number;
  connections: number;
  overflow?: true;
  time?: string;
  namespace?: string;
  workload?: string;
  profile?: string;
  peer_profile?: string;
  peer_network?: string;
  direction?: string;
  outcome?: string;
  dns?: string;
  proto?: string;
  port?: number;
}

export interface Totals {
  totals: Total[];
  gaps: Gap[];
}

export interface Links extends Totals {
  /** What there was no room for in `totals`, without its DNS names, and after a scan without its ports. */
  rest: Total[];
}

export interface Connections {
  records: Flow[];
  has_more: boolean;
}

export interface TimeAsRead {
  at: string;
  in_its_zone: string;
  zone_is_assumed: boolean;
  window: Span;
  /** A time means all of its last unit. */
  length_ms: number;
  within_ms: number;
  warnings: string[];
}

export interface Verdict {
  answer: "exact" | "none" | "ambiguous" | "not-recorded";
  reason?: string;
  /** The matches of each owner, the likeliest first. */
  owners: Flow[][];
  /** The owners after this many have only candidates. */
  sure_owners: number;
  matches_omitted?: number;
  gaps: Gap[];
  at?: string;
  public_address?: { outside: string; inside: string };
}

export interface BillLine {
  [field: string]: string | number | undefined;
  class: string;
  bytes: number;
  cost?: number;
}

export interface Bill {
  lines: BillLine[];
  prices: { currency: string | null; unit: string } | null;
  gaps: Gap[];
}

export interface Policies {
  yaml?: string;
  warnings: string[];
  gaps: Gap[];
}
