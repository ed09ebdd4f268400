// For the benchmark: the milliseconds from asking for the page until all the given parts are drawn.
import { test } from "node:test";
import { given, visit } from "./browser.js";

const drawnAt = (parts) =>
  parts.every((part) => document.querySelector(part)) &&
  !document.querySelector('[aria-busy="true"]') &&
  performance.now();

test("the time to draw a view", async () => {
  for (let round = 0; round < given.rounds; round++) {
    await visit(given.url, async (page) =>
      console.log(`took ${await page.waitForFunction(drawnAt, given.parts, { timeout: 280_000 })}`),
    );
  }
});
