// The page with made-up histories: a shop that has a gap, and 500 workloads.
import assert from "node:assert/strict";
import { readFileSync } from "node:fs";
import { test } from "node:test";
import { column, end, given, screenshot, settled, visit } from "./browser.js";
import "./shapes.js";

/** No two ends overlap, all are in sight, and their text is at least 9 pixels high. */
async function assertReadable(page) {
  await settled(page);
  const boxes = await page
    .locator(".map, .end rect")
    .evaluateAll((all) => all.map((it) => it.getBoundingClientRect().toJSON()));
  const [map, ...ends] = boxes;
  assert.ok(ends.length > 1 && ends.length <= 42, `${ends.length} ends`);
  for (const a of ends) {
    assert.ok(a.left >= map.left && a.right <= map.right && a.top >= map.top && a.bottom <= map.bottom);
    assert.ok(
      ends.every((b) => a === b || a.right <= b.left || b.right <= a.left || a.bottom <= b.top || b.bottom <= a.top),
    );
  }
  assert.ok(
    (await page
      .locator(".end")
      .first()
      .evaluate((it) => it.getScreenCTM().a)) *
      12 >=
      9,
  );
}

test("a shop has all its ends, links as thick as their traffic, and a table that sorts", () =>
  visit(given.shop, async (page) => {
    await page.locator(".summary", { hasText: "12 workloads" }).waitFor();
    await assertReadable(page);
    await screenshot(page, "shop");
    assert.match(await end(page, "shop/cart").getAttribute("aria-label"), /behind the Service shop\/cart/);
    const link = (name) => page.locator(".link", { hasText: name });
    const width = async (name) => Number(await link(name).locator("[marker-end]").getAttribute("stroke-width"));
    assert.ok((await width("shop/catalog → data/postgres")) > 2 * (await width("shop/checkout → shop/cart")));
    assert.match(await link("→ mail.example.org").getAttribute("class"), /failing/);

    assert.equal((await column(page, "To"))[0], "edge/gateway");
    await page.getByRole("button", { name: "To", exact: true }).click();
    await page.locator('th[aria-sort="ascending"]').waitFor();
    assert.equal((await column(page, "To"))[0], "api.pay.example");
    await page.getByRole("button", { name: "Each connection" }).click();
    await page.getByRole("button", { name: "Received" }).click();
    await page.locator("tbody tr:first-child", { hasText: /catalog.*postgres/ }).waitFor();
    await page.getByText("These are the first 500 in this order.").waitFor();
    await screenshot(page, "connections");
    await page.getByRole("link", { name: "Bill" }).click();
    await page.locator(".tiles div", { hasText: /cross-zone.*USD/ }).waitFor();
    await screenshot(page, "bill");
    await page.getByRole("link", { name: "Policy" }).click();
    await page.getByLabel("Namespace").selectOption("shop");
    await page.locator("pre", { hasText: "name: podwire-cart" }).waitFor();
    await screenshot(page, "policy");
    const [download] = await Promise.all([
      page.waitForEvent("download"),
      page.getByRole("button", { name: "Download" }).click(),
    ]);
    assert.equal(readFileSync(await download.path(), "utf8").trim(), (await page.locator("pre").innerText()).trim());
  }));

test("a gap is hatched and has no bar, and dragging chooses a time", () =>
  visit(given.shop, async (page) => {
    await page.locator(".gaps", { hasText: "agent stopped" }).waitFor();
    await settled(page);
    const chart = await page.locator(".u-over").boundingBox();
    const at = (minute) => [chart.x + (chart.width * minute) / 61, chart.y + 20];
    await page.mouse.move(...at(26.5));
    await page.locator(".legend", { hasText: "shop not recorded" }).waitFor();
    const painted = (minute) =>
      page.locator("canvas").evaluate((canvas, x) => {
        const pixels = canvas.getContext("2d").getImageData(x - canvas.getBoundingClientRect().x, 11, 1, 2).data;
        return pixels[3] > 0 && pixels[0] > pixels[2];
      }, at(minute)[0]);
    assert.deepEqual([await painted(26.5), await painted(40.5)], [true, false]);

    await page.mouse.move(...at(40));
    await page.mouse.down();
    await page.mouse.move(...at(50), { steps: 3 });
    await page.mouse.up();
    await page.waitForURL(/since=.*until=/);
    await page.locator(".gaps").waitFor({ state: "detached" });
  }));

test("the keyboard alone filters, and the URL brings the view back", () =>
  visit(
    given.shop,
    async (page) => {
      await end(page, "data/postgres").waitFor();
      const isThere = () =>
        page.evaluate(() => document.activeElement.getAttribute("aria-label")?.startsWith("data/postgres:"));
      for (let presses = 0; presses < 40 && !(await isThere()); presses++) await page.keyboard.press("Tab");
      await screenshot(page, "shop-dark");
      await page.keyboard.press("Enter");
      await page.waitForURL(/workload=data\/postgres/);
      await page.reload();
      await page.locator("tbody tr").first().waitFor();
      assert.deepEqual(await column(page, "From"), ["shop/catalog", "ops/backup", "shop/orders"]);
      await screenshot(page, "chosen-dark");
      await page.goBack();
      await end(page, "shop/cart").waitFor();

      const brightness = () => page.evaluate(() => Number(/\d+/.exec(getComputedStyle(document.body).backgroundColor)));
      assert.ok((await brightness()) < 50);
      await page.getByLabel("Use the light theme").press("Enter");
      assert.ok((await brightness()) > 200);
    },
    { colorScheme: "dark" },
  ));

test("500 workloads fold into namespaces, each can be reached, and names stay text", () =>
  visit(given.large, async (page) => {
    await page.locator(".summary", { hasText: "500 workloads" }).waitFor();
    await assertReadable(page);
    await screenshot(page, "large");
    await end(page, "platform").click();
    const more = page.locator(".end.more", { hasText: "more workloads" });
    await more.waitFor();
    await assertReadable(page);
    await more.click();
    await screenshot(page, "large-namespace");
    await page
      .locator(".stage")
      .getByLabel(given.hostile)
      .or(page.locator(".stage aside").getByText(given.hostile))
      .first()
      .click();
    await page.locator(".chip", { hasText: given.hostile }).waitFor();
    await page.locator('.end[aria-pressed="true"]').waitFor();
    await page.getByRole("cell", { name: given.hostile }).first().waitFor();
    assert.equal(await page.locator("img").count(), 0);
  }));
