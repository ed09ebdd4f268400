import type { JSX } from "preact";
import { useEffect, useState } from "preact/hooks";
import type { Covered, Session } from "./answers";
import { hubToken, signIn, urlToken, useAnswer } from "./ask";
import { BillTab } from "./bill";
import { showTimesIn } from "./format";
import { SignIn } from "./parts/sign-in";
import { Failure, sentence } from "./parts/states";
import { ThemeSwitch, useTheme } from "./parts/theme";
import { PolicyTab } from "./policy";
import { TrafficTab } from "./traffic/tab";
import { useView, type View } from "./view";
import { WhoisTab } from "./whois";

export interface TabProps {
  view: View;
  session: Session;
  theme: string;
}

const TABS = [
  { title: "Traffic", key: undefined, Tab: TrafficTab },
  { title: "Whois", key: "whois", Tab: WhoisTab },
  { title: "Bill", key: "bill", Tab: BillTab },
  { title: "Policy", key: "policy", Tab: PolicyTab },
] as const;
const SOURCES = {
  agent: "This node's agent",
  hub: "The cluster's hub",
  clickhouse: "ClickHouse",
  bucket: "a bucket",
  folder: "A history folder",
};

function ScopeNote({ round }: { round: number }): JSX.Element | null {
  const scope = useAnswer<Covered>("window", [["since", "1m"]], round).answer?.scope;
  return scope ? (
    <aside class="quiet scope" aria-label="Scope">
      {sentence(scope)}
    </aside>
  ) : null;
}

export function App(): JSX.Element {
  const [view, [theme, setTheme], [round, setRound]] = [useView(), useTheme(), useState(0)];
  const { answer: session, error } = useAnswer<Session>("session", [], round);
  if (session?.zone) showTimesIn(session.zone);
  const current = TABS.find((tab) => tab.key === view.get("tab")) ?? TABS[0];
  useEffect(() => {
    document.title = `${current.title} · podwire`;
  }, [current]);
  // A policy from a few minutes of traffic would cut off the nightly job.
  const opened = (tab?: string): View =>
    view.with({ tab, sort: undefined, ...(tab === "policy" && { since: undefined, until: undefined }) });
  return (
    <>
      <header class="top">
        <h1>
          <svg viewBox="0 0 24 24" aria-hidden="true">
            <path d="M5 18c9 0 5-12 14-12" />
            <circle cx="5" cy="18" r="3" />
            <circle cx="19" cy="6" r="3" />
          </svg>
          podwire
        </h1>
        <nav aria-label="Views">
          {session &&
            TABS.map((tab) => (
              <a key={tab.title} href={opened(tab.key).href} aria-current={tab === current ? "page" : undefined}>
                {tab.title}
              </a>
            ))}
        </nav>
        {session && (
          <span class="quiet source" title={`podwire ${session.version}`}>
            {SOURCES[session.source]}
          </span>
        )}
        {hubToken() && <button onClick={() => signIn(null)}>Sign out</button>}
        <ThemeSwitch theme={theme} choose={setTheme} />
      </header>
      {session?.source === "hub" && <ScopeNote round={round} />}
      <main>
        {session && <current.Tab view={view} session={session} theme={theme} />}
        {error?.status === 401 && !urlToken ? (
          <SignIn refusal={hubToken() ? error.message : undefined} />
        ) : (
          error && <Failure error={error} retry={() => setRound(round + 1)} />
        )}
      </main>
    </>
  );
}
