// One end on the map.

import type { JSX } from "preact";
import { count, number, size, text } from "../format";
import { type Amount, type End, fullName, type Sized } from "./graph";
import type { Box } from "./layout";

/** In a box of 12 by 12. */
const ICONS: Record<End["kind"], string> = {
  workload: "M6 .7 10.7 3.3v5.4L6 11.3 1.3 8.7V3.3zM1.5 3.4 6 6l4.5-2.6M6 6v5.3",
  service: "M6 .8 11.2 6 6 11.2.8 6z",
  outside: "M6 .8a5.2 5.2 0 1 0 .01 0M6 .8c-3 3-3 7.4 0 10.4 3-3 3-7.4 0-10.4M1 6h10",
  host: "M1 1.5h10v4H1zM1 6.5h10v4H1z",
  namespace: "M1 2h3.7l1.2 1.5H11V10H1z",
  more: "M1 6h1.5M5.25 6h1.5M9.5 6H11",
};

const ruler = document.createElement("canvas").getContext("2d");
/** Read once, since reading it makes the browser work out every style. */
let family: string | undefined;

/** Cuts the middle out, since names tend to differ at their ends. */
function fitted(name: string, font: string, width: number): string {
  if (!ruler) return name;
  family ??= getComputedStyle(document.body).fontFamily;
  ruler.font = `${font} ${family}`;
  const letters = Array.from(name);
  let shown = name;
  for (let kept = Math.min(letters.length, 60); kept > 2 && ruler.measureText(shown).width > width; kept--) {
    shown = `${letters.slice(0, Math.ceil(kept * 0.6)).join("")}…${letters.slice(-Math.floor(kept * 0.4)).join("")}`;
  }
  return shown;
}

export function describe({ bytes, connections, failed }: Amount): string {
  return `${size(bytes)}, ${count(connections, "connection")}${failed ? `, ${number(failed)} failed` : ""}`;
}

export function Icon({ kind }: { kind: End["kind"] }): JSX.Element {
  return (
    <svg class={`symbol ${kind}`} viewBox="0 0 12 12" aria-hidden="true">
      <path d={ICONS[kind]} />
    </svg>
  );
}

interface Props {
  end: Sized;
  box: Box;
  /** The one through which it is reached. */
  service?: string;
  isChosen: boolean;
  isFaint: boolean;
  choose: () => void;
  point: (isAt: boolean) => void;
}

export function Card({ end, box, service, isChosen, isFaint, choose, point }: Props): JSX.Element {
  const { width, height } = box;
  const what = service ? `${end.about}, behind the Service ${service}` : end.about;
  const place = end.kind === "workload" ? end.namespace : undefined;
  const below = [
    place ?? end.about,
    end.kind === "service" && end.namespace,
    service && `svc ${service.split("/")[1] ?? ""}`,
  ];
  const font = end.kind === "outside" || end.kind === "more" ? "12px" : "600 12px";
  const name = fitted(text(end.name), font, width - 32);
  // A long DNS name goes on in the second line, which has little else to say.
  const [, host, domain] =
    (end.kind === "outside" && name !== text(end.name) && /^(.+\.)([^.]+\.[a-z]+)$/.exec(text(end.name))) || [];
  const press = (event: KeyboardEvent): void => {
    if (event.key !== "Enter" && event.key !== " ") return;
    event.preventDefault();
    choose();
  };
  return (
    <g
      class={`end ${end.kind}${isFaint ? " faint" : ""}`}
      transform={`translate(${box.x - width / 2},${box.y - height / 2})`}
      role="button"
      tabindex={0}
      aria-pressed={isChosen}
      aria-label={`${fullName(end)}: ${text(what)}; ${describe(end)}`}
      onClick={choose}
      onKeyDown={press}
      onPointerEnter={() => point(true)}
      onPointerLeave={() => point(false)}
      onFocus={() => point(true)}
      onBlur={() => point(false)}
    >
      <title>{`${fullName(end)}\n${text(what)}\n${describe(end)}`}</title>
      <rect width={width} height={height} rx={6} />
      <path class={`symbol ${end.kind}`} d={ICONS[end.kind]} transform={`translate(8,${height > 30 ? 9 : 5})`} />
      {height > 30 ? (
        <>
          <text class="name" x={26} y={19}>
            {host ? fitted(host, font, width - 32) : name}
          </text>
          {domain ? (
            <text class="name" x={26} y={35}>
              {fitted(domain, font, width - 32)}
            </text>
          ) : (
            <text class="about" x={8} y={35}>
              {fitted(text(below.filter(Boolean).join(" · ")), "11px", width - 14)}
            </text>
          )}
        </>
      ) : (
        <>
          <text class="name" x={26} y={15}>
            {fitted(fullName(end), font, width - (end.kind === "namespace" ? 110 : 84))}
            {end.kind === "namespace" && (
              <tspan class="about" dx={6}>
                ×{end.members?.length}
              </tspan>
            )}
          </text>
          <text class="about" x={width - 7} y={15} text-anchor="end">
            {size(end.bytes)}
          </text>
        </>
      )}
    </g>
  );
}
