// The panel's "Compare with stock". The server keeps its state, so it outlasts a reload.
import { app } from "../../../scripts/app.js";
import { describeComparison, differenceOf, markdownOf } from "./comparison.js";
import { button, copy, element, fill, note, warning } from "./dom.js";
import { request, requestComfy } from "./pack.js";

const PASSES = ["Warming up stock", "Measuring stock", "Warming up our kernels", "Measuring our kernels"];
const ABOUT = "Runs this workflow twice with the pack off and twice with it on. Nothing is saved or changed.";

/** `machine()` gives the card and the versions, and `faults()` how stock is known to fail here. */
export function compareSection(machine, faults) {
  const [body, message] = [element("div.amdk-stack"), element("div.amdk-stack", { role: "status" })];
  const start = button("Compare with stock", () => (faults().length ? warnFirst() : begin()));
  const cancel = button("Cancel", () => request("compare/cancel", {}).then(refresh));
  const copyResult = button("Copy result", () => copy(markdownOf(status, difference, machine()), message));
  let [status, difference, isQueueing] = [{ state: "none" }, "", false];

  function warnFirst() {
    const choices = [button("Compare anyway", begin), button("Do not compare", () => fill(message))];
    const risks = faults().map((fault) => warning(`Stock ComfyUI is known to crash here. ${fault}`));
    fill(message, risks, element("div.amdk-buttons", {}, choices));
  }

  async function begin() {
    fill(message);
    isQueueing = start.disabled = true;
    let passes;
    try {
      ({ passes } = await request("compare", { prompt: (await app.graphToPrompt()).output }));
      for (const pass of passes) {
        const { node_errors } = await requestComfy("/prompt", pass);
        if (Object.keys(node_errors ?? {}).length) throw new Error("Some of its nodes have errors");
      }
    } catch (error) {
      const hint = passes ? ". Run the workflow to see which." : "";
      fill(message, warning(`The comparison did not start. ${error.message}${hint}`));
      if (passes) await request("compare/cancel", {}).catch(() => {});
    }
    isQueueing = false;
    await refresh();
  }

  function describe() {
    const { state, begun, passes, on, error } = status;
    if (state === "finished") return describeComparison(status, difference);
    if (state === "failed") return warning(`The run ${on ? "with our kernels" : "of stock ComfyUI"} failed: ${error}`);
    if (state !== "running") return note(state === "cancelled" && "The last comparison was cancelled. ", ABOUT);
    const doing = begun ? `${PASSES[begun - 1]}, ${begun} of ${passes}` : "Waiting for the queue";
    return element("label", {}, doing, element("progress", { value: Math.max(begun - 0.5, 0), max: passes }));
  }

  async function refresh() {
    const next = await request("compare");
    if (isQueueing) return;
    if (next.state === "finished" && JSON.stringify(next) !== JSON.stringify(status))
      difference = await differenceOf(next).catch(() => "The pictures are no longer there.");
    status = next;
    fill(body, describe());
    start.disabled = status.state === "running";
    cancel.hidden = status.state !== "running";
    copyResult.hidden = status.state !== "finished";
  }

  cancel.hidden = copyResult.hidden = true;
  return { parts: [body, element("div.amdk-buttons", {}, start, cancel, copyResult), message], refresh };
}
