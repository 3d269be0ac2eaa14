// The open workflow's last run, stage by stage, shown on our nodes and in the panel.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { element, fill, groupBy, note } from "./dom.js";
import { isOurKernel, isOurNode, nodesOf, request } from "./pack.js";
import { activeTab, notePrompt, promptsOf } from "./tabs.js";

const TAB_POLL_MS = 200;
const WIDTH = 320;
const STATUS_HEIGHT = 150;
const NOT_RUN = "Run the workflow to see what served this node.";
const STATES = { running: "Running now.", cancelled: "It was cancelled.", failed: "It ended with an error." };

/** Sends "change" after each refresh. */
export const runEvents = new EventTarget();

const statuses = new WeakMap(); // by node
let run = null;

/** The node that a prompt knows by this id, after the subgraphs' nodes that it lies in. */
function nodesAlong(path) {
  let graph = app.rootGraph;
  return path.split(":").map((id) => {
    const node = graph?.getNodeById(id);
    graph = node?.subgraph;
    return node;
  });
}

const nodeOf = ({ node }) => nodesAlong(node).at(-1);

export const usedOps = () => new Set(run?.stages.flatMap(({ served = [] }) => served.map(({ op }) => op)));

/** The ops by what served them. Where that was not ours, why. */
function describeOps(served) {
  const groups = groupBy(
    served,
    ({ implementation, reason }) => `${implementation} ${!isOurKernel(implementation) && reason}`,
  );
  const rows = groups.map((rows) => {
    const { implementation, reason } = rows[0];
    const ours = isOurKernel(implementation);
    const ops = rows.map(({ op }) => op).join(", ");
    return [
      element(`dt.amdk-tag${ours ? ".amdk-ours" : ""}`, {}, implementation),
      element("dd", { title: rows.map((row) => `${row.op}: ${row.reason}`).join("\n") }, ops, !ours && note(reason)),
    ];
  });
  return rows.length > 0 && element("dl.amdk-served", {}, rows);
}

function describeStage({ name, ran, cached, summary, enabled, served }) {
  if (!ran) return element("strong", {}, `${name} ${run.state === "running" ? "has not run yet" : "did not run"}`);
  let whose = served.some(({ implementation }) => isOurKernel(implementation)) ? "our kernels" : "stock's kernels";
  if (enabled && !cached && run.state === "running" && !served.length) whose = "starting";
  return [
    element("strong", {}, `${name}: ${whose}`, cached && [" ", note("from the cache")]),
    element("p", {}, summary),
    describeOps(served),
  ];
}

const testingText = ({ op, ops }) => `Testing this GPU, ${op} of ${ops}`;

export function describeRun() {
  if (!run) return note("Run the workflow to see what the pack did.");
  const stages = run.stages.filter((stage) => !stage.node || nodeOf(stage));
  return [
    STATES[run.state] && note(STATES[run.state]),
    stages.map((stage) => element("div.amdk-card", {}, describeStage(stage))),
    !run.stages.length && run.state !== "running" && note("No model ran."),
  ];
}

function showStatus(node) {
  const stages = run?.stages.filter((stage) => stage.node && nodeOf(stage) === node) ?? [];
  fill(
    statuses.get(node),
    run?.testing && element("p.amdk-testing", {}, testingText(run.testing), note("This happens once.")),
    stages.length ? stages.map(describeStage) : note(run ? "This node was not in the last run." : NOT_RUN),
  );
}

export function attachStatus(node) {
  statuses.set(node, element("div.amdk.amdk-status"));
  const options = { serialize: false, getMinHeight: () => STATUS_HEIGHT };
  node.addDOMWidget("status", "amd_kernels_status", statuses.get(node), options).serialize = false;
  node.setSize([WIDTH, node.computeSize()[1]]);
  fill(statuses.get(node), note(NOT_RUN));
}

let badged = [];
const badge = () => new LGraphBadge({ text: `AMD kernels: ${testingText(run.testing)}`, bgColor: "#7a5200" });

/** On the node that waits for the self-test, which need not be one of ours. */
function showWait() {
  for (const node of badged) node.badges = node.badges.filter((each) => each !== badge);
  badged = run?.testing?.node ? nodesAlong(run.testing.node).filter(Boolean) : [];
  for (const node of badged) node.badges = [...node.badges, badge];
  app.canvas.setDirty(true);
}

function show() {
  for (const node of nodesOf(app.rootGraph).filter(isOurNode)) showStatus(node);
  showWait();
  runEvents.dispatchEvent(new Event("change"));
}

let latest = 0;

export async function refreshRuns() {
  const [turn, prompts] = [++latest, promptsOf(activeTab())];
  if (run && !prompts.includes(run.prompt)) {
    run = null;
    show();
  }
  // With the server away, what was last heard stands. ComfyUI tells the user that it is reconnecting.
  const answer = prompts.length ? await request("last_run", { prompts }).catch(() => run) : null;
  if (turn !== latest) return;
  run = answer;
  show();
}

let soon;
/** Once for a burst of events. */
function refreshSoon() {
  soon ??= setTimeout(() => {
    soon = undefined;
    refreshRuns();
  }, 200);
}

export function followRuns() {
  // No event says that another tab has become the active one, and each frontend switches in its own way.
  let shown;
  setInterval(() => {
    const tab = JSON.stringify(activeTab());
    if (tab !== shown) refreshRuns();
    shown = tab;
  }, TAB_POLL_MS);
  const { queuePrompt } = api;
  api.queuePrompt = async function (...args) {
    const tab = activeTab();
    const answer = await queuePrompt.apply(this, args);
    if (answer?.prompt_id) notePrompt(tab, answer.prompt_id);
    refreshSoon();
    return answer;
  };
  // Every page gets "status" as a prompt begins and ends, even one that was reloaded meanwhile.
  for (const event of ["status", "executing", "amd_kernels.testing"]) api.addEventListener(event, refreshSoon);
  api.addEventListener("progress", () => run?.stages.some(({ enabled, served }) => enabled && !served.length) && refreshSoon());
  api.addEventListener("graphChanged", show);
}
