// What the scripts know of the pack's Python side.
import { api } from "../../../scripts/api.js";

/** Our node for each type of link. */
export const NODES = {
  MODEL: "AMDKernelsModel",
  CLIP: "AMDKernelsCLIP",
  VAE: "AMDKernelsVAE",
  UPSCALE_MODEL: "AMDKernelsUpscaleModel",
};

/** Undefined for a node that the server lacks. */
export const definitionOf = (name) => LiteGraph.registered_node_types[name]?.nodeData;

export const isOurNode = (node) => Object.values(NODES).includes(node.comfyClass);

/** The root graph and every subgraph that it uses, each once. */
export function graphsOf(root) {
  const graphs = new Set([root]);
  for (const { nodes } of graphs) for (const node of nodes) if (node.isSubgraphNode()) graphs.add(node.subgraph);
  return [...graphs];
}

export const nodesOf = (root) => graphsOf(root).flatMap(({ nodes }) => nodes);

export const isOurKernel = (implementation) => /^(triton|fused)/.test(implementation);

/** With a body, it posts. Throws the server's own words for a refusal. */
export async function requestComfy(route, body) {
  const post = body && { method: "POST", headers: { "Content-Type": "application/json" }, body: JSON.stringify(body) };
  const answer = await api.fetchApi(route, post);
  if (answer.ok) return answer.json();
  const { error } = await answer.json().catch(() => ({}));
  throw new Error(error?.message ?? error ?? `${answer.status} ${answer.statusText}`);
}

export const request = (route, body) => requestComfy(`/amd_kernels/${route}`, body);
