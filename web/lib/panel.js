// The sidebar panel: whether the pack works, the last run, the comparison, the self-test, and what `auto` picks.
import { api } from "../../../scripts/api.js";
import { compareSection } from "./compare.js";
import { button, copy, element, fill, groupBy, note, warning } from "./dom.js";
import { manualLink } from "./manual.js";
import { isOurKernel, request } from "./pack.js";
import { describeRun, runEvents, usedOps } from "./runs.js";

const POLL_MS = 1000;
const LONGEST_BAR = 4; // a speed-up
const VERSIONS = ["pack", "ComfyUI", "torch", "triton", "kitchen", "driver"];

const isCard = (gpu) => gpu.arch !== "interpreter";
const count = (number, noun) => `${number} ${noun}${number === 1 ? "" : "s"}`;
const section = (title, body) => element("section", { ariaLabel: title }, element("h3", {}, title), body);

/** The cards and the versions, as pairs of a name and a value. */
function machineOf({ gpus, system }) {
  const cards = gpus.map((gpu) => (isCard(gpu) ? `${gpu.name} (${gpu.arch})` : "none: Triton's interpreter"));
  const versions = VERSIONS.filter((name) => name in system);
  return [
    ...(cards.length ? cards : ["none"]).map((card) => ["GPU", card]),
    ...versions.map((name) => [name, system[name].replace(/^(triton|comfy-kitchen) /, "")]),
  ];
}

function describeMachine(report) {
  const rows = machineOf(report).map(([name, value]) => [element("dt", {}, name), element("dd", {}, value)]);
  const traps = report.traps.filter((trap) => !trap.startsWith("None of our kernels")); // the first line has those
  return [element("dl.amdk-versions", {}, rows), traps.map((trap) => warning(trap))];
}

function headline({ state, line, remedy }) {
  const advice = remedy && element("p", {}, remedy, " ", manualLink("troubleshooting.md", "Troubleshooting"));
  return element(`div.amdk-health.amdk-${state}`, {}, element("strong", {}, line), advice);
}

function describeHealth({ testing: [testing], again }, { health }) {
  if (!testing) return headline(health);
  const [at, of] =
    again?.state === "running" ? [Math.min(again.done + 1, again.total), again.total] : [testing.op, testing.ops];
  return headline({ state: "testing", line: `Testing this GPU, ${at} of ${of}.` });
}

function describeAgain({ state, done, total, waiting }) {
  if (state === "finished") return note(`Testing again has finished: ${count(total, "test")} repeated.`);
  if (state === "stopped") return note(`Testing again was stopped after ${count(done, "test")}.`);
  if (state === "failed") return warning("Testing again could not go on. The log says why.");
  return waiting
    ? warning(`Testing again is waiting: ${waiting}.`)
    : note("Testing again, whenever the queue is empty.");
}

function describeProgress({ testing, again, put_off }, { gpus }) {
  const rows = gpus.flatMap((gpu) => gpu.choices);
  const ops = (rows) => new Set(rows.map(({ op }) => op)).size;
  const failed = ops(rows.filter(({ failures }) => Object.keys(failures).length));
  let idle = `${count(ops(rows), "op")} tested${failed ? `, ${failed} with a failure` : ""}.`;
  idle = gpus.some(isCard) ? `${idle} Others are tested when a run first needs them.` : "There is no GPU to test.";
  const bars = testing.map(({ task, done, total }) =>
    element("label", {}, task, element("progress", { value: done, max: total || 1 })),
  );
  return [
    bars.length ? bars : [note(idle), again && describeAgain(again)],
    put_off.map(({ task, reason }) => warning(`${task} is put off: ${reason}`)),
  ];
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
  const used = usedOps();
  const usedFirst = (rows) => [...rows].sort((a, b) => used.has(b.op) - used.has(a.op));
  const cards = gpus.map(({ name, choices }) => [
    gpus.length > 1 && element("strong", {}, name),
    groupBy(usedFirst(choices), ({ op, dtype }) => `${op} ${dtype}`).map((rows) => describeOp(rows, longest)),
  ]);
  return [note("Measured speed-up, by the size of the call. The mark is stock's speed."), cards];
}

/** The `render` and `destroy` of a sidebar tab. It asks the server only while it can be seen. */
export function panel(addKernels) {
  const [health, message, machine, progress, run, choices] = Array.from({ length: 6 }, () => element("div.amdk-stack"));
  message.role = "status";
  const again = button("Test again", () => post("test_again"));
  const stop = button("Stop", () => post("stop_testing"));
  const copyReport = button("Copy report", () => copy(report.text, message));
  const compare = compareSection(
    () => (report ? machineOf(report) : []),
    () => report?.stock_faults ?? [],
  );
  again.disabled = copyReport.disabled = stop.hidden = true;
  const root = element(
    "div.amdk.amdk-panel",
    {},
    element("header", {}, element("h2", {}, "AMD kernels"), button("Add to workflow", addKernels), health),
    section("Last run", run),
    section("Comparison", compare.parts),
    section("Self-test", [progress, element("div.amdk-buttons", {}, again, stop, copyReport), message]),
    section("Machine", machine),
    section("What auto picks", choices),
  );
  let report, reportedAt, timer, asking;

  async function refresh() {
    if (asking || document.hidden || !root.offsetParent) return;
    asking = true;
    try {
      const status = await request("progress");
      const stage = JSON.stringify([status.again, status.trouble, status.testing.map(({ task }) => task)]);
      if (stage !== reportedAt) [report, reportedAt] = [await request("report"), stage];
      fill(health, describeHealth(status, report));
      fill(machine, describeMachine(report));
      fill(progress, describeProgress(status, report));
      fill(choices, describeChoices(report));
      again.disabled = status.testing_again || !report.gpus.some(isCard);
      stop.hidden = !status.testing_again;
      copyReport.disabled = false;
      await compare.refresh();
    } catch (error) {
      reportedAt = undefined;
      fill(health, headline({ state: "broken", line: `The server did not answer: ${error.message}` }));
    } finally {
      asking = false;
    }
  }

  async function post(route) {
    again.disabled = true;
    fill(message);
    await request(route, {}).catch((error) => fill(message, warning(`The server did not answer: ${error.message}`)));
    refresh();
  }

  const showRun = () => fill(run, describeRun());
  const expireReport = () => (reportedAt = undefined); // a prompt may have tested something

  return {
    render(container) {
      if (root.parentNode === container) return; // ComfyUI calls this on each of its own updates
      container.replaceChildren(root);
      timer ??= setInterval(refresh, POLL_MS);
      runEvents.addEventListener("change", showRun);
      api.addEventListener("status", expireReport);
      fill(message);
      expireReport();
      showRun();
      refresh();
    },
    destroy() {
      timer = clearInterval(timer);
      runEvents.removeEventListener("change", showRun);
      api.removeEventListener("status", expireReport);
      root.remove();
    },
  };
}
