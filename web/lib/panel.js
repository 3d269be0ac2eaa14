// The sidebar panel: the machine, the self-test, the last run, and what `auto` picks for each op.
import { element, fill, groupBy } from "./dom.js";
import { isOurKernel, request } from "./pack.js";
import { describeRun, runEvents, workflowRuns } from "./runs.js";

const POLL_MS = 1000;
const LONGEST_BAR = 4; // a speed-up

const isCard = (gpu) => gpu.arch !== "interpreter";
const note = (text) => element("small", {}, text);
const warning = (text) => element("p.amdk-warning", {}, text);
const section = (title, body) => element("section", { ariaLabel: title }, element("h3", {}, title), body);

function describeMachine({ gpus, system, traps }) {
  const names = gpus.map((gpu) => (isCard(gpu) ? `${gpu.name} (${gpu.arch})` : "No GPU: Triton's interpreter"));
  const versions = Object.entries(system).filter(([name]) =>
    ["pack", "ComfyUI", "torch", "triton", "kitchen", "driver"].includes(name),
  );
  const rows = versions.map(([name, value]) => [
    element("dt", {}, name),
    element("dd", {}, value.replace(/^(triton|comfy-kitchen) /, "")),
  ]);
  return [
    (names.length ? names : ["No GPU: the pack stands aside"]).map((name) => element("strong", {}, name)),
    element("dl.amdk-versions", {}, rows),
    traps.map(warning),
  ];
}

function describeProgress({ testing, testing_again, put_off, trouble }, { gpus }) {
  if (trouble.length) return trouble.map(({ cause, remedy }) => warning(`None of our kernels can run. ${cause} ${remedy}`));
  const tested = new Set(gpus.flatMap((gpu) => gpu.choices.map(({ op }) => op))).size;
  let idle = `${tested} ${tested === 1 ? "op" : "ops"} tested. Others are tested when a run first needs them.`;
  if (testing_again) idle = "Testing again, whenever the queue is empty.";
  if (!gpus.some(isCard)) idle = "There is no GPU to test.";
  const bars = testing.map(({ task, done, total }) =>
    element("label", {}, `Testing ${task}`, element("progress", { value: done, max: total || 1 })),
  );
  return [bars.length ? bars : note(idle), put_off.map(({ task, reason }) => warning(`${task} is put off: ${reason}`))];
}

function describeRuns() {
  const runs = workflowRuns().map((run) => element("div.amdk-card", {}, describeRun(run)));
  return runs.length ? runs : note("Add the nodes and run the workflow to see what served each model.");
}

function bar(speedup, longest) {
  const track = element("span.amdk-bar", { role: "img", ariaLabel: `${speedup.toFixed(2)} times stock's speed` });
  track.style.setProperty("--length", Math.min(speedup / longest, 1));
  track.style.setProperty("--stock", 1 / longest);
  return track;
}

/** `rows` are one op's size classes. Neighbours that share a reason give it once. */
function describeOp(rows, longest) {
  const [{ op, dtype, failures }] = rows;
  const lines = rows.map(({ size, choice, reason, speedup }, index) => [
    element(
      `div.amdk-choice${isOurKernel(choice) ? ".amdk-ours" : ""}`,
      {},
      element("span", {}, size),
      element("span.amdk-tag", { title: choice ?? "" }, choice ?? "nothing"),
      speedup && [bar(speedup, longest), element("span", {}, `${speedup.toFixed(1)}×`)],
    ),
    reason !== rows[index + 1]?.reason && note(reason),
  ]);
  const failed = Object.entries(failures).map(([name, reason]) => warning(`${name} failed: ${reason}`));
  return element("div.amdk-card", {}, element("strong", {}, op, " ", note(dtype)), lines, failed);
}

function describeChoices({ gpus }) {
  const speedups = gpus.flatMap((gpu) => gpu.choices.map(({ speedup }) => speedup ?? 0));
  if (!speedups.length) return note("Nothing has been tested yet.");
  const longest = Math.min(Math.max(2, ...speedups), LONGEST_BAR);
  const used = new Set(workflowRuns().flatMap(({ served }) => served.map(({ op }) => op)));
  const usedFirst = (rows) => [...rows].sort((a, b) => used.has(b.op) - used.has(a.op));
  const cards = gpus.map(({ name, choices }) => [
    gpus.length > 1 && element("strong", {}, name),
    groupBy(usedFirst(choices), ({ op, dtype }) => `${op} ${dtype}`).map((rows) => describeOp(rows, longest)),
  ]);
  return [note("Measured speed-up, by the size of the call. The mark is stock's speed."), cards];
}

/** The `render` and `destroy` of a sidebar tab. It asks the server only while it is open. */
export function panel(addKernels) {
  const [message, machine, progress, runs, choices] = Array.from({ length: 5 }, () => element("div.amdk-stack"));
  message.role = "status";
  const again = element("button", { onclick: testAgain, disabled: true }, "Test again");
  const copy = element("button", { onclick: copyReport, disabled: true }, "Copy report");
  const root = element(
    "div.amdk.amdk-panel",
    {},
    element(
      "header",
      {},
      element("h2", {}, "AMD kernels"),
      element("button", { onclick: addKernels }, "Add to workflow"),
    ),
    section("Machine", machine),
    section("Self-test", [progress, element("div.amdk-buttons", {}, again, copy), message]),
    section("Last run", runs),
    section("What auto picks", choices),
  );
  let report, reportedAt, timer, asking;

  async function refresh() {
    if (asking) return;
    asking = true;
    try {
      const status = await request("progress");
      const stage = JSON.stringify([status.testing_again, status.trouble, status.testing.map(({ task }) => task)]);
      if (stage !== reportedAt) [report, reportedAt] = [await request("report"), stage];
      fill(machine, describeMachine(report));
      fill(progress, describeProgress(status, report));
      fill(choices, describeChoices(report));
      again.disabled = status.testing_again || !report.gpus.some(isCard);
      copy.disabled = false;
    } catch (error) {
      reportedAt = undefined;
      fill(progress, warning(`The server did not answer: ${error.message}`));
    } finally {
      asking = false;
    }
  }

  function refreshAll() {
    reportedAt = undefined;
    fill(runs, describeRuns());
    refresh();
  }

  async function testAgain() {
    again.disabled = true;
    fill(message);
    await request("test_again", "POST").catch((error) =>
      fill(message, warning(`The test did not start: ${error.message}`)),
    );
    refreshAll();
  }

  async function copyReport() {
    try {
      await navigator.clipboard.writeText(report.text);
      fill(message, note("Copied. The report holds no paths or user names."));
    } catch {
      // A page that is served over plain HTTP from another machine has no clipboard.
      const text = element("textarea", { readOnly: true, rows: 8, wrap: "off" }, report.text);
      message.replaceChildren(note("The browser does not allow copying here. Copy the report from this box."), text);
      text.select();
    }
  }

  return {
    render(container) {
      if (root.parentNode === container) return; // ComfyUI calls this on each of its own updates
      container.replaceChildren(root);
      timer ??= setInterval(refresh, POLL_MS);
      runEvents.addEventListener("change", refreshAll);
      fill(message);
      refreshAll();
    },
    destroy() {
      timer = clearInterval(timer);
      runEvents.removeEventListener("change", refreshAll);
      root.remove();
    },
  };
}
