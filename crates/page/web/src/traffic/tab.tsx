import type { JSX } from "preact";
import { useEffect, useMemo, useState } from "preact/hooks";
import type { Links, Totals } from "../answers";
import type { TabProps } from "../app";
import { idleMs, type Pair, useAnswer } from "../ask";
import { count, number, size } from "../format";
import { Filters } from "../parts/filters";
import { type Period, PeriodPicker, usePeriod } from "../parts/period";
import { Empty, Failure, Gaps, Panel } from "../parts/states";
import { Choice } from "../parts/table";
import type { View } from "../view";
import { Chart } from "./chart";
import { Flows } from "./flows";
import { fold } from "./fold";
import { graphOf, type Link, linksOf, merged, overflowOf, throughServices, totalOf } from "./graph";
import { TrafficMap } from "./map";
import { Busiest, Members } from "./side";
import { minutesOfStep } from "./steps";

/** From the last answer to the next question. */
const REFRESH_MS = 10_000;
/** Longer ones cost their source more, and change less. */
const LIVE_PERIODS = ["5m", "15m", "1h"];

export function TrafficTab({ view, session, theme }: TabProps): JSX.Element {
  const [round, setRound] = useState(0);
  const refresh = (): void => setRound((before) => before + 1);
  const period = usePeriod(view, session.source === "folder" ? "all" : "15m", round);
  const canBeLive = LIVE_PERIODS.includes(period.since) && !view.get("until");
  const isLive = canBeLive && !view.get("paused");
  useEffect(() => {
    const timer = setInterval(() => {
      if (isLive && !document.hidden && idleMs() >= REFRESH_MS) refresh();
    }, 1000);
    return () => clearInterval(timer);
  }, [isLive]);

  // A refresh that finds the same window asks again too, but not before it knows that.
  const settled = useMemo(() => round, [period.answer]);
  const asked = period.exactly && [...period.exactly, ...view.filters];
  const mapped = useAnswer<Links>("links", asked, settled);
  const series = view.subject.length > 0 ? "workload" : "namespace";
  const timed = useAnswer<Totals>(
    "totals",
    asked && [...asked, ["group-by", `time:${period.answer ? minutesOfStep(period.answer) : 1}m,${series}`]],
    settled,
  );
  // Connections are asked for after the map, since a hub serves only four questions at once.
  const afterMap = useMemo(() => ({ asked: mapped.to && [...mapped.to], round: settled }), [mapped.answer]);
  const rows = useMemo(() => mapped.answer && linksOf(mapped.answer), [mapped.answer]);
  const links = useMemo(() => merged((rows ?? []).map((link) => ({ ...link, port: "" }))), [rows]);
  const known = useMemo(() => namesIn(links), [links]);

  const [error, isWaiting] = [period.error ?? mapped.error, period.isWaiting || mapped.isWaiting];
  const isEmpty = mapped.answer?.totals.length === 0;
  const timedSpan = { since: timed.to?.get("since") ?? "", until: timed.to?.get("until") ?? "" };
  const measures = (
    <Choice
      label="Measure"
      view={view}
      setting="measure"
      options={[
        [undefined, "Bytes"],
        ["connections", "Connections"],
      ]}
    />
  );
  return (
    <>
      <div class="toolbar">
        <Filters view={view} known={known} />
        <PeriodPicker view={view} period={period} />
        {canBeLive ? (
          <button
            class="live"
            aria-pressed={isLive}
            onClick={() => view.with({ paused: isLive ? "1" : undefined }).go()}
          >
            Live
          </button>
        ) : (
          <button onClick={refresh}>Refresh</button>
        )}
      </div>
      <Panel
        title="Map"
        isWaiting={isWaiting}
        head={mapped.answer && !error && <Summary totals={mapped.answer} links={links} />}
      >
        <div class="stage">
          {error && <Failure error={error} retry={refresh} />}
          {isEmpty && !error && <Nothing view={view} period={period} />}
          {mapped.answer && !isEmpty && !error && <Stage links={links} view={view} />}
        </div>
      </Panel>
      {!error && (
        <Panel title="Over time" isWaiting={period.isWaiting || timed.isWaiting} head={measures}>
          <div class="timeline">
            {timed.error && <Failure error={timed.error} retry={refresh} />}
            {timed.answer && (
              <Chart
                answer={timed.answer}
                span={timedSpan}
                minutes={parseInt(timed.to?.get("group-by")?.slice("time:".length) ?? "")}
                view={view}
                theme={theme}
              />
            )}
          </div>
          <Gaps gaps={mapped.answer?.gaps ?? []} />
        </Panel>
      )}
      {!error && !isEmpty && (
        <Flows view={view} links={rows} answer={mapped.answer} {...afterMap} isBehind={isWaiting} retry={refresh} />
      )}
    </>
  );
}

function Stage({ links, view }: { links: Link[]; view: View }): JSX.Element {
  // Only with new links: until they come, a new subject would open a namespace with the old ones.
  const graph = useMemo(() => fold(throughServices(links), view), [links]);
  const [listed, list] = useState<string | undefined>(undefined);
  const opened = graph.ends.find((end) => end.id === listed);
  return (
    <>
      <TrafficMap graph={graph} view={view} list={(end) => list(end.id)} />
      {opened ? (
        <Members end={opened} view={view} close={() => list(undefined)} />
      ) : (
        <Busiest links={links} view={view} />
      )}
    </>
  );
}

function Summary({ totals, links }: { totals: Links; links: Link[] }): JSX.Element {
  const { bytes, connections, failed } = totalOf(links);
  const workloads = useMemo(() => graphOf(links).ends.filter((end) => end.kind === "workload").length, [links]);
  const left = overflowOf(totals);
  return (
    <p class="summary">
      <span>
        <b>{size(bytes)}</b>
      </span>
      <span>
        <b>{number(connections)}</b> {connections === 1 ? "connection" : "connections"}
      </span>
      <span>
        <b>{number(workloads)}</b> {workloads === 1 ? "workload" : "workloads"}
      </span>
      {failed > 0 && (
        <span class="bad">
          <b>{number(failed)}</b> refused or unanswered
        </span>
      )}
      {left && (
        <span class="doubtful">
          <b>{size(left.bytes)}</b> more could not be told apart
        </span>
      )}
      {totals.gaps.length > 0 && <span class="doubtful">{count(totals.gaps.length, "gap")} in this time</span>}
    </p>
  );
}

function Nothing({ view, period }: { view: View; period: Period }): JSX.Element {
  const isFiltered = view.filters.length > 0;
  const title = isFiltered
    ? "No connection matches these filters"
    : period.answer?.share === 0
      ? "Nothing was recorded in this time"
      : "No connections in this time";
  return (
    <Empty title={title}>
      <p>
        {isFiltered && (
          <a class="button" href={view.without(view.filters).href}>
            Remove the filters
          </a>
        )}
        {period.since !== "all" && (
          <a class="button" href={view.with({ since: "all", until: undefined }).href}>
            Show all history
          </a>
        )}
      </p>
    </Empty>
  );
}

/** What the filter's field suggests. */
function namesIn(links: Link[]): Pair[] {
  const { ends } = graphOf(links);
  const namespaces = [...new Set(ends.flatMap((end) => end.namespace ?? []))].map((name): Pair => ["namespace", name]);
  const services = [...new Set(links.flatMap((link) => link.service || []))].map((name): Pair => ["service", name]);
  return [...namespaces, ...ends.flatMap((end) => (end.subject.length === 1 ? end.subject : [])), ...services];
}
