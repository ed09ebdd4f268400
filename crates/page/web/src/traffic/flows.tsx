// The table of flows: added up by their ends and port, or one by one.

import type { JSX } from "preact";
import type { Connections, Flow, Links } from "../answers";
import { type Pair, useAnswer } from "../ask";
import { inBrief, number, ownerName, partyName, size, state, text } from "../format";
import { Failure, Panel } from "../parts/states";
import { Bar, Choice, type Column, Table } from "../parts/table";
import type { View } from "../view";
import { Icon } from "./card";
import { type End, fullName, type Link, overflowOf } from "./graph";

interface Props {
  view: View;
  /** With their ports. */
  links?: Link[];
  answer?: Links;
  /** The time and the filters. */
  asked?: Pair[];
  round: number;
  /** Another question is on its way. */
  isBehind: boolean;
  retry: () => void;
}

export function Flows({ view, links, answer, asked, round, isBehind, retry }: Props): JSX.Element {
  const isEach = view.get("rows") === "connections";
  const sort = view.get("sort") ?? (isEach ? "-start" : "-bytes");
  const each = useAnswer<Connections>("connections", asked && isEach ? [...asked, ["sort", sort]] : undefined, round);
  const { error, isWaiting } = each;
  const left = answer && overflowOf(answer);
  const rows = (
    <Choice
      label="Rows"
      view={view}
      setting="rows"
      options={[
        [undefined, "Added up"],
        ["connections", "Each connection"],
      ]}
    />
  );
  return (
    <Panel title="Flows" isWaiting={isWaiting || isBehind} head={rows}>
      {error && <Failure error={error} retry={retry} />}
      {!isEach && left && (
        <p class="note">{size(left.bytes)} is in no row, since there are too many, or its records were evicted.</p>
      )}
      {!isEach && answer && answer.rest.length > 0 && (
        <p class="note">
          Only {number(answer.totals.length)} of the largest totals keep every detail. The rest are added up without their
          DNS names, or even their ports. Add a filter to see them.
        </p>
      )}
      {!isEach && links && (
        <Table label="Flows" columns={linkColumns(view, links[0]?.bytes ?? 0)} rows={links} sort={sort} view={view} />
      )}
      {each.answer && (
        <>
          <p class="foot">{listed(each.answer)}</p>
          <Table label="Connections" columns={flowColumns(view)} rows={each.answer.records} sort={sort} view={view} />
        </>
      )}
    </Panel>
  );
}

function listed({ records, has_more }: Connections): string {
  const part = has_more ? `These are the first ${number(records.length)} in this order. ` : "";
  return `${part}Each watched end of a connection has a row.`;
}

function linkColumns(view: View, most: number): Column<Link>[] {
  const name = (end: End): JSX.Element => (
    <a href={view.about(end.subject).href}>
      <Icon kind={end.kind} />
      {fullName(end)}
    </a>
  );
  const port = (link: Link): number => parseInt(link.port) || 0;
  return [
    { title: "From", key: "from", order: (link) => fullName(link.from), cell: (link) => name(link.from) },
    { title: "To", key: "to", order: (link) => fullName(link.to), cell: (link) => name(link.to) },
    {
      title: "Service",
      key: "service",
      order: (link) => link.service,
      cell: ({ service }) => service && <a href={view.about([["service", service]]).href}>{text(service)}</a>,
    },
    {
      title: "Port",
      key: "port",
      order: port,
      cell: (link) =>
        port(link) ? <a href={view.filtered([["to-port", String(port(link))]]).href}>{link.port}</a> : link.port,
    },
    {
      title: "Connections",
      key: "connections",
      isNumber: true,
      order: (link) => link.connections,
      cell: (link) => number(link.connections),
    },
    {
      title: "Failed",
      key: "failed",
      isNumber: true,
      order: (link) => link.failed,
      cell: ({ failed }) => failed > 0 && <span class="bad">{number(failed)}</span>,
    },
    {
      title: "Bytes",
      key: "bytes",
      isNumber: true,
      order: (link) => link.bytes,
      cell: (link) => (
        <>
          {size(link.bytes)}
          <Bar share={link.bytes / most} />
        </>
      ),
    },
  ];
}

function flowColumns(view: View): Column<Flow>[] {
  const bytes = (amount?: number): string => (amount === undefined ? "" : size(amount));
  const whois = (flow: Flow): string =>
    view.with({
      tab: "whois",
      ours: flow.outside ?? flow.local,
      theirs: flow.remote,
      over: flow.proto,
      at: flow.start,
      within: undefined,
    }).href;
  return [
    { title: "Began", key: "start", cell: (flow) => inBrief(flow.start) },
    { title: "Owner", key: "owner", cell: ownerName },
    { title: "Process", key: "process", cell: (flow) => text(flow.owner.process ?? "") },
    {
      title: "Local",
      cell: (flow) => (
        <a class="address" href={whois(flow)} title="Ask whois about this connection">
          {flow.local}
        </a>
      ),
    },
    { title: "Way", cell: (flow) => `${flow.proto} ${flow.direction}` },
    { title: "Remote", key: "remote", cell: (flow) => <span class="address">{flow.remote}</span> },
    { title: "Peer", cell: (flow) => partyName(flow.peer) ?? text(flow.dns ?? "") },
    { title: "Sent", key: "sent", isNumber: true, cell: (flow) => bytes(flow.tx_bytes) },
    { title: "Received", key: "received", isNumber: true, cell: (flow) => bytes(flow.rx_bytes) },
    {
      title: "State",
      key: "state",
      cell: (flow) => <span class={flow.outcome === "established" ? "" : "bad"}>{state(flow)}</span>,
    },
  ];
}
