// Names, numbers and times for people.

import type { Flow, Party } from "./answers";

/** Of every time on the page: the browser's, unless `--tz` names another. */
export let zone = Intl.DateTimeFormat().resolvedOptions().timeZone;

export function showTimesIn(name: string): void {
  try {
    zone = new Intl.DateTimeFormat("en", { timeZone: name.replace(/^UTC(?=[+-])/, "") }).resolvedOptions().timeZone;
  } catch {
    zone = "UTC";
  }
}

/** Spells out what would hide or reorder text, as the commands do. Any process can choose its own name. */
export function text(name: string): string {
  const unsafe = /[\p{Cc}\u061c\u200b\u200e\u200f\ufeff\u2028-\u202e\u2060-\u206f]/gu;
  return name.replace(unsafe, (char) => `\\u{${char.charCodeAt(0).toString(16)}}`);
}

export function size(bytes: number): string {
  let [value, unit] = [bytes, "B"];
  for (const larger of ["KiB", "MiB", "GiB", "TiB", "PiB"]) {
    if (value >= 999.5) [value, unit] = [value / 1024, larger];
  }
  return `${value.toFixed(value < 9.95 && unit !== "B" ? 1 : 0)} ${unit}`;
}

const numbers = new Intl.NumberFormat("en");

export function number(value: number): string {
  return numbers.format(value);
}

export function count(value: number, noun: string): string {
  return `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
}

const formats = new Map<string, Intl.DateTimeFormat>();

/** `2026-01-06 09:14:03`, which the server reads back. */
export function inFull(time: string | number): string {
  const format =
    formats.get(zone) ?? new Intl.DateTimeFormat("sv", { timeZone: zone, dateStyle: "short", timeStyle: "medium" });
  formats.set(zone, format);
  return format.format(new Date(time));
}

/** Without today's date. */
export function inBrief(time: string | number): string {
  return inFull(time).replace(inFull(Date.now()).slice(0, 11), "");
}

export function span(from: string | number, to: string | number): string {
  return `${inBrief(from)} to ${inFull(from).startsWith(inFull(to).slice(0, 11)) ? inFull(to).slice(11) : inFull(to)}`;
}

/** A process names itself, so its name goes in brackets, where it cannot pass for a pod's. */
export function partyName(party: Party): string | undefined {
  if (party.kind === "pod" && party.namespace && !party.name) return text(`${party.namespace}/*`);
  if (party.name !== undefined && party.kind !== "process")
    return text([party.namespace, party.name].filter(Boolean).join("/"));
  return party.kind === "process" && party.process !== undefined ? `[${text(party.process)}]` : undefined;
}

export function ownerName(flow: Flow): string {
  return (partyName(flow.owner) ?? `(${flow.owner.kind})`) + (flow.unresolved ? "?" : "");
}

export function state(flow: Flow): string {
  return flow.outcome === "established" ? (flow.end ? "closed" : "open") : flow.outcome;
}

export function sum<T>(items: T[], of: (item: T) => number): number {
  return items.reduce((total, item) => total + of(item), 0);
}
