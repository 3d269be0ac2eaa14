// The workflow's one toggle: a Boolean node, or a widget of the one subgraph that holds all our nodes.
import { isOurNode, nodesOf } from "./pack.js";

export const TOGGLE = { name: "amd_kernels", label: "AMD kernels", type: "PrimitiveBoolean" };

const toggleNodeIn = (graph) => graph.nodes.find((node) => node.properties?.[TOGGLE.name]);

/** The input that turns a node's kernels on and off, if it has one. */
function switchOf(node) {
  const isToggle = node.type === TOGGLE.type;
  const name = isOurNode(node) ? "enabled" : isToggle ? "value" : node.isSubgraphNode() && TOGGLE.name;
  return node.inputs.find((input) => input.name === name);
}

const widgetOf = (node) => node.getWidgetFromSlot(switchOf(node));

/** What the switch is set to, by its own widget or through wires. Undefined if only a run can tell. */
function valueOf(node, input = switchOf(node)) {
  const { graph } = node;
  const link = graph.links.get(input.link);
  if (!link) return node.getWidgetFromSlot(input)?.value;
  if (link.origin_id == graph.inputNode?.id) {
    const outer = nodesOf(graph.rootGraph).find(({ subgraph }) => subgraph === graph);
    return outer && valueOf(outer, outer.inputs[link.origin_slot]);
  }
  const origin = graph.getNodeById(link.origin_id);
  return origin?.type === TOGGLE.type && !origin.mode ? valueOf(origin) : undefined;
}

/** Our node's greyed `enabled` shows the toggle's value, and keeps it if the toggle goes. */
export function followToggle(node) {
  const { serialize } = node;
  // ComfyUI serializes after every edit. Copying the value then keeps both changes in one step of undo.
  node.serialize = () => {
    if (node.graph) widgetOf(node).value = valueOf(node) ?? widgetOf(node).value;
    return serialize.call(node);
  };
}

/**
 * Wires every loose switch to the toggle, which it makes if there is none. A node that the user has turned off stays
 * so. Returns the root's node that has the toggle, whether that `isNew`, and the nodes that were `wired`.
 */
export function wireToggle(root, added) {
  const isLoose = (node) => node.type !== TOGGLE.type && switchOf(node) && switchOf(node).link == null;
  const earlier = toggleNodeIn(root)
    ? [toggleNodeIn(root)]
    : root.nodes.filter((node) => node.subgraph && isLoose(node));
  const voters = earlier.length ? earlier : added.length ? added : nodesOf(root).filter(isOurNode);
  const on = voters.some((node) => valueOf(node) !== false);
  const [wired, visited] = [[], new Set()];

  function looseIn(graph) {
    for (const { subgraph } of graph.nodes.filter((node) => node.isSubgraphNode())) {
      if (visited.has(subgraph)) continue; // several nodes can share one
      visited.add(subgraph);
      connect(subgraph, looseIn(subgraph));
    }
    return graph.nodes.filter((node) => isLoose(node) && (node.subgraph || !on || valueOf(node)));
  }

  function connect(graph, nodes) {
    for (const node of nodes) {
      widgetOf(node).value = on;
      if (toggleNodeIn(graph)) toggleNodeIn(graph).connect(0, node, node.inputs.indexOf(switchOf(node)));
      else subgraphInput(graph).connect(switchOf(node), node);
      wired.push(node);
    }
  }

  const loose = looseIn(root);
  const isNew = !toggleNodeIn(root) && (loose.length > 1 || loose.some(isOurNode));
  if (isNew) addToggleNode(root, on);
  if (toggleNodeIn(root)) connect(root, loose);
  else if (wired.length && loose.length) widgetOf(loose[0]).value = on;
  if (wired.length) for (const node of nodesOf(root)) if (node.subgraph && switchOf(node)) label(node);
  const toggle = toggleNodeIn(root) ?? loose[0] ?? nodesOf(root).find((node) => node.properties?.[TOGGLE.name]);
  return { toggle, isNew, wired };
}

const subgraphInput = (subgraph) =>
  subgraph.inputs.find(({ name }) => name === TOGGLE.name) ??
  Object.assign(subgraph.addInput(TOGGLE.name, "BOOLEAN"), { label: TOGGLE.label });

function label(outer) {
  for (const labelled of [switchOf(outer), widgetOf(outer)]) if (labelled) labelled.label = TOGGLE.label;
  outer.expandToFitContent();
}

function addToggleNode(graph, on) {
  const toggle = LiteGraph.createNode(TOGGLE.type, TOGGLE.label);
  graph.add(toggle);
  toggle.properties[TOGGLE.name] = true;
  toggle.widgets[0].value = on;
}
