// Registers the action, the nodes' status and the panel with ComfyUI.
import { app } from "../../scripts/app.js";
import { element } from "./lib/dom.js";
import { addKernels, dropUnfed } from "./lib/insert.js";
import { removeEmptyGroups } from "./lib/layout.js";
import { isOurNode } from "./lib/pack.js";
import { panel } from "./lib/panel.js";
import { attachStatus, followRuns, refreshRuns } from "./lib/runs.js";
import { TOGGLE, followToggle } from "./lib/toggle.js";

const ACTION = { label: "Add AMD kernels", icon: "pi pi-bolt" };

function act() {
  const { added, wired, loaders } = addKernels(app.rootGraph, app.canvas);
  let detail = loaders
    ? "Every loader has its node already."
    : "This workflow has no connected model, CLIP or VAE loader.";
  if (wired) detail = `The "${TOGGLE.label}" toggle now turns the whole workflow's kernels on and off.`;
  if (added) detail = `Added ${added} ${added === 1 ? "node" : "nodes"}. ${detail}`;
  app.extensionManager.toast.add({ severity: wired ? "success" : "info", summary: "AMD kernels", detail, life: 5000 });
}

function nodeCreated(node) {
  if (isOurNode(node)) {
    attachStatus(node);
    followToggle(node);
  } else if (node.comfyClass !== TOGGLE.type) return;
  const { onRemoved } = node;
  node.onRemoved = () => {
    onRemoved?.call(node);
    if (node.graph) removeEmptyGroups(node.graph, TOGGLE.label, node);
  };
}

const NAME = "AMDKernels";
// Each installed copy of the pack serves this script.
if (!app.extensions.some(({ name }) => name === NAME)) {
  app.registerExtension({
    name: NAME,
    commands: [{ id: "AMDKernels.Add", ...ACTION, function: act }],
    menuCommands: [{ path: ["Edit"], commands: ["AMDKernels.Add"] }],
    actionBarButtons: [{ ...ACTION, tooltip: "Add AMD kernels after every model, CLIP and VAE loader", onClick: act }],
    getCanvasMenuItems: () => [{ content: ACTION.label, callback: act }],
    nodeCreated,
    afterConfigureGraph: () => void setTimeout(refreshRuns), // an undo makes the nodes anew
    setup() {
      document.head.append(element("link", { rel: "stylesheet", href: new URL("style.css", import.meta.url) }));
      const { graphToPrompt } = app;
      app.graphToPrompt = async function (...args) {
        const made = await graphToPrompt.apply(this, args);
        dropUnfed(made.output);
        return made;
      };
      followRuns();
      app.extensionManager.registerSidebarTab({
        id: "amd-kernels",
        type: "custom",
        icon: ACTION.icon,
        title: "AMD kernels",
        label: "Kernels",
        tooltip: "AMD kernels",
        ...panel(act),
      });
    },
  });
}
