import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Flow, TimeAsRead, Verdict } from "./answers";
import type { TabProps } from "./app";
import { type Asked, type Pair, useAnswer } from "./ask";
import { count, inFull, ownerName, partyName, size, state, text, zone } from "./format";
import { onSubmit } from "./parts/forms";
import { Empty, Failure, Gaps, Panel, sentence } from "./parts/states";
import type { Changes } from "./view";

/** The fields' names in the URL, and the server's for them. */
const FIELDS = {
  ours: "address",
  theirs: "peer",
  over: "proto",
  at: "at",
  within: "within",
  zone: "tz",
  dates: "date-order",
};
const MAX_OWNERS = 10;
const MAX_IN_FULL = 3;
const TYPING_MS = 200;
const HIDDEN = "NAT that the agent cannot see may have changed it";
const MEANINGS = {
  exact: "Every match has this owner, and nothing is missing from the record.",
  none: "The address is ours, the time was recorded in full, and nothing matches.",
  ambiguous: "Something matches, but it does not prove who it was.",
  "not-recorded": "Nothing matches, but it may have been missed.",
};

function parametersOf(fields: Changes): Pair[] {
  return [...Object.entries(FIELDS).map(([key, name]): Pair => [name, fields[key] ?? ""]), ["browser-tz", zone]];
}

export function WhoisTab({ view, session }: TabProps): JSX.Element {
  const sent: Changes = Object.fromEntries(Object.keys(FIELDS).map((key) => [key, view.get(key)]));
  const [[typed, setTyped], [round, setRound]] = [useState(sent), useState(0)];
  useEffect(() => setTyped(sent), [JSON.stringify(sent)]);
  const timeFields = parametersOf({ ...typed, ours: "", theirs: "", over: "" });
  const time = useAnswer<TimeAsRead>("time", typed.at?.trim() ? timeFields : undefined, round, TYPING_MS);
  const verdict = useAnswer<Verdict>("whois", (sent.ours ?? sent.theirs) ? parametersOf(sent) : undefined, round);
  const submit = onSubmit((fields) => {
    view.with(fields).go();
    setRound(round + 1);
  });
  const bound = (name: string): { name: string; value: string; onInput: (event: Event) => void } => ({
    name,
    value: typed[name] ?? "",
    onInput: (event) => setTyped({ ...typed, [name]: (event.currentTarget as HTMLInputElement).value }),
  });
  return (
    <div class="beside">
      <form class="panel padded fields" aria-label="Whois" autocomplete="off" onSubmit={submit}>
        <h2>Whose connection was it?</h2>
        <label class="wide">
          Our address, as they saw it
          <input {...bound("ours")} placeholder="192.0.2.11:37250" required={!typed.theirs} />
        </label>
        <label class="wide">
          Their address, if you have it
          <input {...bound("theirs")} placeholder="198.51.100.7:25" />
        </label>
        <label class="wide">
          Time, as the report writes it
          <input
            {...bound("at")}
            placeholder="Tue, 6 Jan 2026 10:14:03 +0100"
            required={!session.live}
            aria-describedby="as-read"
          />
        </label>
        <div class="wide as-read" id="as-read" role="status">
          <AsRead time={time} isLive={session.live} />
        </div>
        <label>
          Zone, if the time has none
          <input {...bound("zone")} placeholder={zone} />
        </label>
        <label>
          Within
          <input {...bound("within")} placeholder="30s" />
        </label>
        <label>
          Dates
          <select {...bound("dates")}>
            <option value="">Refuse if unclear</option>
            <option value="dmy">Day first</option>
            <option value="mdy">Month first</option>
          </select>
        </label>
        <label>
          Protocol
          <input {...bound("over")} placeholder="any" />
        </label>
        <button class="primary wide">Find the owner</button>
      </form>
      <Panel title="Answer" isWaiting={verdict.isWaiting}>
        {verdict.error && <Failure error={verdict.error} retry={() => setRound(round + 1)} />}
        {verdict.answer && !verdict.isWaiting && <Answer verdict={verdict.answer} />}
        {!verdict.error && !verdict.answer && !verdict.isWaiting && (
          <Empty title="Nothing asked yet">
            <p>Copy the address, the port and the time from the report.</p>
          </Empty>
        )}
      </Panel>
    </div>
  );
}

function AsRead({ time, isLive }: { time: Asked<TimeAsRead>; isLive: boolean }): JSX.Element {
  if (time.error) return <p class="bad">{sentence(time.error.message)}</p>;
  if (!time.answer)
    return (
      <p class="quiet">
        {isLive ? "With no time, it asks about the connections that are open now." : "A history needs a time."}
      </p>
    );
  const { at, in_its_zone, zone_is_assumed, length_ms, within_ms, warnings } = time.answer;
  return (
    <>
      <p>
        Read as <b>{in_its_zone}</b>
      </p>
      <p class="quiet">
        {at.replace(".000Z", "Z")}
        {length_ms > 1000 && `, all ${length(length_ms)} of it`}, give or take {Math.floor(within_ms / 1000)} s.
        {zone_is_assumed && " It names no zone, so that one is assumed."}
      </p>
      {warnings.map((warning) => (
        <p key={warning} class="doubtful">
          {sentence(warning)}
        </p>
      ))}
    </>
  );
}

function length(millis: number): string {
  if (millis % 3_600_000 === 0 && millis > 3_600_000) return `${millis / 3_600_000} h`;
  return millis % 60_000 === 0 && millis > 60_000 ? `${millis / 60_000} min` : `${millis / 1000} s`;
}

function Answer({ verdict }: { verdict: Verdict }): JSX.Element {
  const { answer, reason, owners, gaps, public_address: mapped } = verdict;
  const unlisted = verdict.matches_omitted ?? 0;
  return (
    <div class="padded" role="status">
      <div class={`verdict ${answer}`}>
        <strong>{answer}</strong>
        <p>
          {MEANINGS[answer]} {reason && answer !== "none" && sentence(reason)}
        </p>
      </div>
      {answer === "none" && (
        <p>
          {verdict.at ? "Check the report's zone, or widen Within." : "For a connection that has ended, give a time."}
        </p>
      )}
      {mapped && (
        <p>
          {mapped.outside} is the public address of {mapped.inside}.
        </p>
      )}
      <Gaps gaps={gaps} isOpen />
      {owners.slice(0, MAX_OWNERS).map((flows, rank) => (
        <Owner
          key={rank}
          flows={flows}
          rank={owners.length > 1 ? rank + 1 : undefined}
          isCandidate={rank >= verdict.sure_owners}
        />
      ))}
      {owners.length > MAX_OWNERS && (
        <ol start={MAX_OWNERS + 1} aria-label="Further owners">
          {owners.slice(MAX_OWNERS).map((flows, place) => (
            <li key={place}>
              {flows[0] && ownerName(flows[0])}{" "}
              <span class="quiet">
                {count(flows.length, MAX_OWNERS + place >= verdict.sure_owners ? "candidate" : "connection")}
              </span>
            </li>
          ))}
        </ol>
      )}
      {unlisted > 0 && (
        <p class="quiet">{count(unlisted, "more connection")} matched. A port or their address narrows them down.</p>
      )}
    </div>
  );
}

interface OwnerProps {
  flows: Flow[];
  rank?: number;
  isCandidate: boolean;
}

function Owner({ flows, rank, isCandidate }: OwnerProps): JSX.Element | null {
  const [likeliest] = flows;
  if (!likeliest) return null;
  return (
    <article class="owner">
      <h3>
        {rank && `${rank}. `}
        {ownerName(likeliest)}{" "}
        <span class="quiet">
          {likeliest.owner.kind} on {text(likeliest.node)}
          {isCandidate && ", only a candidate"}
        </span>
      </h3>
      {flows.slice(0, MAX_IN_FULL).map((flow) => (
        <dl key={flow.node + flow.id}>
          {facts(flow).map(
            ([label, value]) =>
              value && (
                <div key={label}>
                  <dt>{label}</dt>
                  <dd>{text(value)}</dd>
                </div>
              ),
          )}
        </dl>
      ))}
      {flows.length > MAX_IN_FULL && (
        <p class="quiet">And {count(flows.length - MAX_IN_FULL, "more connection")} of this owner.</p>
      )}
    </article>
  );
}

function facts(flow: Flow): [string, string | undefined][] {
  const { owner, local, remote } = flow;
  const ends = { in: `accepted at ${local} from ${remote}`, unknown: `between ${local} and ${remote}` }[flow.direction];
  const believed = flow.outside ? `Perhaps ${flow.outside}` : "Not known";
  return [
    ["Workload", owner.workload && `${owner.workload_kind ?? ""} ${owner.workload}`],
    ["Container", owner.container],
    ["Process", [owner.process, owner.pid && `pid ${owner.pid}`].filter(Boolean).join(", ")],
    ["Connection", `${flow.proto} ${ends ?? `from ${local} to ${remote}`}`],
    ["Summary", flow.summary && "Of many connections. Port 0 and an empty address stand for any."],
    ["Seen as", flow.outside_unknown ? `${believed}: ${HIDDEN}` : flow.outside],
    ["Backend", flow.backend_unknown && `Not known: ${HIDDEN}`],
    ["Peer", partyName(flow.peer) ?? flow.dns],
    [
      "Time",
      `${inFull(flow.start)}${flow.end ? ` to ${inFull(flow.end).replace(inFull(flow.start).slice(0, 11), "")}` : ""} ${zone}, ${state(flow)}`,
    ],
    [
      "Traffic",
      flow.tx_bytes === undefined ? undefined : `${size(flow.tx_bytes)} sent, ${size(flow.rx_bytes ?? 0)} received`,
    ],
    ["UID", owner.uid],
  ];
}
