// "Add AMD kernels": our node after every loader, and one toggle for them.
import { bringIntoView, place, removeEmptyGroups } from "./layout.js";
import { NODES, definitionOf, graphsOf, isOurNode } from "./pack.js";
import { TOGGLE, wireToggle } from "./toggle.js";

/** As one step of undo. Counts the nodes that it added, the switches that it wired, and the outputs of loaders. */
export function addKernels(root, canvas) {
  canvas.emitBeforeChange();
  try {
    const graphs = graphsOf(root);
    // Some templates count fewer links than they have, and a new one would take the place of an old one.
    for (const { state, links } of graphs)
      for (const id of links.keys()) if (id > state.lastLinkId) state.lastLinkId = id;
    const sources = graphs.flatMap(({ nodes }) => nodes.flatMap(loaderOutputs));
    const bare = sources.filter(
      ({ node, slot, type }) => !isCovered(node.graph, linksFrom(node.graph, node, slot), type),
    );
    const added = bare.map(insertAfter);
    const { toggle, isNew, wired } = wireToggle(root, added);
    for (const graph of graphs) {
      const within = (nodes) => nodes.filter((node) => node.graph === graph);
      const created = within([...(isNew ? [toggle] : []), ...added]);
      const near = within([...bare.map(({ node }) => node), ...wired]).filter((node) => !created.includes(node));
      removeEmptyGroups(graph, TOGGLE.label);
      if (created.length) place(graph, created, near, TOGGLE.label);
    }
    if (wired.length && toggle.graph === canvas.graph) bringIntoView(canvas, toggle);
    return { added: added.length, wired: wired.length, loaders: sources.length };
  } finally {
    canvas.emitAfterChange();
    canvas.setDirty(true, true);
  }
}

/** Takes our nodes that nothing feeds out of a prompt. A loader that is muted or bypassed then acts as without them. */
export function dropUnfed(prompt) {
  for (const [id, { class_type, inputs }] of Object.entries(prompt)) {
    const definition = Object.values(NODES).includes(class_type) && definitionOf(class_type);
    if (!definition || Object.keys(definition.input.required)[0] in inputs) continue;
    delete prompt[id];
    for (const { inputs } of Object.values(prompt))
      for (const [name, value] of Object.entries(inputs))
        if (Array.isArray(value) && value[0] === id) delete inputs[name];
    return dropUnfed(prompt);
  }
}

/** An id is a number or a string, by the frontend's version. */
const linksFrom = (graph, node, slot) =>
  [...graph.links.values()].filter((link) => link.origin_id == node.id && link.origin_slot === slot);

/** The connected outputs where a model that we have a node for begins. A LoRA loader or a switch only passes one on. */
function loaderOutputs(node) {
  const definition = node.constructor.nodeData;
  if (!definition || node.isVirtualNode) return [];
  const loads = /load/i.test(`${definition.name} ${definition.category}`) || node.inputs.every((input) => input.widget);
  return (definition.output ?? []).flatMap((type, slot) => {
    const begins = loads && !node.inputs.some((input) => input.type === type);
    return begins && definitionOf(NODES[type]) && linksFrom(node.graph, node, slot).length ? [{ node, slot, type }] : [];
  });
}

/** Whether every way onward from these links leads through our node, as when the user put it after a LoRA. */
function isCovered(graph, links, type, path = []) {
  return links.every((link) => {
    const target = graph.getNodeById(link.target_id);
    if (!target || path.includes(target)) return false;
    if (isOurNode(target)) return true;
    const inner = target.isSubgraphNode() && target.subgraph;
    const onward = inner
      ? linksFrom(inner, inner.inputNode, link.target_slot)
      : target.outputs.flatMap((output, slot) => (output.type === type ? linksFrom(graph, target, slot) : []));
    return onward.length > 0 && isCovered(inner || graph, onward, type, [...path, target]);
  });
}

function insertAfter({ node: loader, slot, type }) {
  const { graph } = loader;
  const node = LiteGraph.createNode(NODES[type]);
  graph.add(node);
  const links = linksFrom(graph, loader, slot).map(({ target_id, target_slot, parentId }) => [
    target_id,
    target_slot,
    parentId,
  ]);
  loader.connect(slot, node, 0);
  for (const [id, input, reroute] of links) {
    const target = graph.getNodeById(id);
    if (target) {
      const link = node.connect(0, target, input, reroute);
      // A node that is not installed is saved as it was read, whatever has been wired to it since.
      const saved = target.last_serialization?.inputs?.find(({ name }) => name === target.inputs[input].name);
      if (saved && link) saved.link = link.id;
    } else if (id == graph.outputNode?.id) graph.outputs[input].connect(node.outputs[0], node, reroute);
  }
  return node;
}
