// Requests to the server, and their state while a component waits.

import { useLayoutEffect, useState } from "preact/hooks";

export type Pair = [string, string];

export interface Asked<T> {
  /** The latest answer, which stays while the next is awaited. */
  answer?: T;
  /** The parameters that it answers. */
  to?: URLSearchParams;
  error?: Refusal;
  isWaiting: boolean;
}

export class Refusal extends Error {
  constructor(
    message: string,
    /** 0 if nothing answered. */
    readonly status: number,
  ) {
    super(message);
  }
}

const HUB_TOKEN = "podwire-token";
/** Longer than any of the server's own limits. */
const PATIENCE_MS = 11 * 60_000;

let pending = 0;
let lastAnswered = 0;

/** How long the server has had nothing to do for this page. */
export function idleMs(): number {
  return pending > 0 ? 0 : Date.now() - lastAnswered;
}

/** `podwire ui` puts its token in the URL. A hub's is typed in, and lasts as long as the tab. */
export const urlToken = new URLSearchParams(location.search).get("token");

export function hubToken(): string | null {
  return sessionStorage.getItem(HUB_TOKEN);
}

export function signIn(token: string | null): void {
  if (token) sessionStorage.setItem(HUB_TOKEN, token);
  else sessionStorage.removeItem(HUB_TOKEN);
  location.reload();
}

async function ask(target: string, signal: AbortSignal): Promise<unknown> {
  const token = urlToken ?? hubToken();
  const headers: HeadersInit = token ? { Authorization: `Bearer ${encodeURI(token)}` } : {};
  pending += 1;
  try {
    const response = await fetch(target, { headers, signal });
    const body = (await response.json().catch(() => undefined)) as { error?: string } | undefined;
    if (response.ok && body) return body;
    throw new Refusal(body?.error ?? `the answer cannot be read (HTTP ${response.status})`, response.status);
  } finally {
    pending -= 1;
    lastAnswered = Date.now();
  }
}

/** Asks whenever the parameters or `round` change, and drops the question before. No parameters, no question. */
export function useAnswer<T>(route: string, parameters: Pair[] | undefined, round = 0, delayMs = 0): Asked<T> {
  const query = parameters && new URLSearchParams(parameters).toString();
  const question = query === undefined ? undefined : `${round} ${route} ${query}`;
  const [state, setState] = useState<Omit<Asked<T>, "isWaiting"> & { question?: string }>({});
  // A plain effect would wait for the next frame, and a view asks several questions in turn.
  useLayoutEffect(() => {
    if (query === undefined) return;
    const [dropped, to] = [new AbortController(), new URLSearchParams(query)];
    const fail = (error: unknown): void => {
      const silence = new Refusal("podwire does not answer: see whether it still runs", 0);
      if (!dropped.signal.aborted) setState({ question, to, error: error instanceof Refusal ? error : silence });
    };
    const deadline = setTimeout(() => {
      fail(new Refusal("the search took too long: choose a shorter time", 0));
      dropped.abort();
    }, PATIENCE_MS);
    const begin = (): void => {
      void ask(`ui/${route}?${query}`, dropped.signal)
        .then((answer) => setState({ question, to, answer: answer as T }), fail)
        .finally(() => clearTimeout(deadline));
    };
    const beginning = delayMs > 0 ? setTimeout(begin, delayMs) : undefined;
    if (beginning === undefined) begin();
    return () => {
      clearTimeout(beginning);
      clearTimeout(deadline);
      dropped.abort();
    };
  }, [question]);
  if (question === undefined) return { isWaiting: false };
  const isWaiting = state.question !== question;
  // A failure stays while the same is asked again, or it would flash at each refresh.
  const error = state.to?.toString() === query ? state.error : undefined;
  return { answer: state.answer, to: state.answer && state.to, error, isWaiting };
}
