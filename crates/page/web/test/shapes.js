// The map's folding and layout, for seeded graphs with cycles and shared Services. It needs no browser.
import assert from "node:assert/strict";
import { test } from "node:test";
import { buildSync } from "esbuild";

const contents = ["traffic/fold", "traffic/graph", "traffic/layout", "view"].map(
  (file) => `export * from "./${file}";`,
);
const stdin = {
  contents: contents.join(""),
  resolveDir: decodeURIComponent(new URL("../src", import.meta.url).pathname),
};
const [{ text }] = buildSync({ stdin, bundle: true, format: "esm", write: false }).outputFiles;
const page = await import(`data:text/javascript;base64,${Buffer.from(text).toString("base64")}`);
const { fold, fullName, layOut, linksOf, throughServices, View } = page;

const rounds = JSON.parse(process.env.GIVEN ?? "{}").full ? 400 : 28;

function call(from, to, service = "") {
  const profile = (name, behind) => JSON.stringify(["pod", ...name.split("/"), "Deployment", {}, behind, false]);
  const ends = { profile: profile(from, ""), peer_profile: profile(to, service) };
  return { ...ends, direction: "out", outcome: "established", bytes: 1000, connections: 1 };
}

test("a Service in front of two workloads is an end of its own", () => {
  const totals = [call("a/cart", "a/blue", "a/web"), call("a/cart", "a/green", "a/web")];
  const links = throughServices(linksOf({ totals, rest: [] }));
  assert.deepEqual(
    links.map(({ from, to, bytes }) => `${fullName(from)} ${fullName(to)} ${bytes}`),
    ["a/cart a/web 2000", "a/web a/blue 1000", "a/web a/green 1000"],
  );
});

test("a folded namespace has what passed through its Service once", () => {
  const crowd = Array.from({ length: 40 }, (_, number) => call(`b/w${number}`, "c/db"));
  const totals = [call("e/gate", "a/blue", "a/web"), call("e/gate", "a/green", "a/web"), ...crowd];
  const links = throughServices(linksOf({ totals, rest: [] }));
  const folded = fold(links, new View([])).ends.find((end) => end.id === "namespace a");
  assert.deepEqual([folded.bytes, folded.connections], [2000, 2]);
});

test("a filter by kind still folds", () => {
  const node = (number) => JSON.stringify(["node", "", `n${number}`, "", {}, "", false]);
  const totals = Array.from({ length: 200 }, (_, number) => ({ ...call("a/cart", "a/db"), peer_profile: node(number) }));
  assert.ok(fold(linksOf({ totals, rest: [] }), new View([["kind", "node"]])).ends.length <= 40);
});

test("any graph fits, and every end is on the map or in one of its folds", () => {
  let seed = 1;
  const below = (count) => (seed = (seed * 48_271) % 2_147_483_647) % count;
  const leaves = (end) => end.members?.flatMap(leaves) ?? [end.id];
  for (let round = 0; round < rounds; round++) {
    const [namespaces, workloads] = [1 + below([3, 100][round % 2]), 1 + below([4, 4, 60][round % 3])];
    const name = () => `n${below(namespaces)}/w${below(workloads)}`;
    const totals = Array.from({ length: 1 + below(round % 7 < 5 ? 25 : 600) }, () =>
      call(name(), name(), below(4) ? "" : name()),
    );
    const links = throughServices(linksOf({ totals, rest: [] }));
    const graph = fold(links, new View(round % 5 ? [] : [["namespace", "n0"]]));
    assert.ok(graph.ends.length <= 40, `round ${round} has ${graph.ends.length} ends`);
    assert.deepEqual(new Set(graph.ends.flatMap(leaves)), new Set(links.flatMap(({ from, to }) => [from.id, to.id])));
    const { boxes, paths } = layOut(graph, { width: 1100, height: 500 });
    assert.deepEqual([boxes.size, paths.size], [graph.ends.length, graph.links.length]);
    assert.doesNotMatch([...paths.values()].join(), /NaN|undefined/);
  }
});
