// Which prompts were queued from which workflow's tab. It lasts through a reload.
//
// A workflow's id alone would not do: a template that is opened twice has one id. Nor would its path, which changes
// on saving and is used again after closing.
import { app } from "../../../scripts/app.js";

const KEY = "amd_kernels.prompts";
const NO_ID = "00000000-0000-0000-0000-000000000000"; // of a workflow from an API file, until its tab is left
const MOST_TABS = 50;
const MOST_PROMPTS = 200; // for each. The last to be queued may be far from running.

const tabs = JSON.parse(sessionStorage.getItem(KEY) ?? "[]"); // the most recent last

export const activeTab = () => ({ id: app.rootGraph.id, path: app.extensionManager.workflow.activeWorkflow?.path });

function entryOf({ id, path }) {
  const isOpen = (tab) => app.extensionManager.workflow.openWorkflows.some((workflow) => workflow.path === tab.path);
  const alike = tabs.filter((tab) => (tab.id === NO_ID ? tab.path === path : tab.id === id));
  return alike.find((tab) => tab.path === path) ?? alike.findLast((tab) => !isOpen(tab));
}

export const promptsOf = (tab) => entryOf(tab)?.prompts ?? [];

export function notePrompt(tab, prompt) {
  const earlier = entryOf(tab);
  if (earlier) tabs.splice(tabs.indexOf(earlier), 1);
  tabs.push({ ...tab, prompts: [...(earlier?.prompts ?? []), prompt].slice(-MOST_PROMPTS) });
  tabs.splice(0, tabs.length - MOST_TABS);
  try {
    sessionStorage.setItem(KEY, JSON.stringify(tabs));
  } catch {
    // With the storage full, they last until a reload.
  }
}
