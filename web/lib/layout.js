// Finds room for new nodes without moving the user's. A box is [x, y, width, height].

const GAP = 30;
const GROUP_TITLE = 40;
const TOOLBARS = 70; // pixels along the edges of the view

function boxOf(node) {
  const title = LiteGraph.NODE_TITLE_HEIGHT;
  return [node.pos[0], node.pos[1] - title, node.size[0], node.size[1] + title];
}

const frameOf = ({ pos, size }) => [...pos, ...size];

const overlap = (a, b) => [0, 1].every((axis) => a[axis] < b[axis] + b[axis + 2] && b[axis] < a[axis] + a[axis + 2]);

const centre = (box) => [box[0] + box[2] / 2, box[1] + box[3] / 2];

/** Every place for a box of this size that is beside something taken, and on nothing taken. */
function freeBoxes(size, taken) {
  const [xs, ys] = [0, 1].map((axis) => [
    ...new Set(taken.flatMap((box) => [box[axis], box[axis] - size[axis] - GAP, box[axis] + box[axis + 2] + GAP])),
  ]);
  return xs.flatMap((x) => ys.map((y) => [x, y, ...size])).filter((box) => !taken.some((other) => overlap(box, other)));
}

/** Puts the nodes in a group of their own, as a row or a column, in the free place that is closest to the `near` ones. */
export function place(graph, nodes, near, title) {
  const others = graph.nodes.filter((node) => !nodes.includes(node)).map(boxOf);
  const frames = [...graph.groups, graph.inputNode, graph.outputNode].filter(Boolean);
  const taken = [...others, ...frames.map(frameOf)];
  const boxes = nodes.map(boxOf);
  const targets = near.map((node) => centre(boxOf(node)));

  let best = { distance: Infinity };
  for (const axis of [0, 1]) {
    const size = [0, 0];
    size[axis] = boxes.reduce((sum, box) => sum + box[axis + 2] + GAP, GAP);
    size[1 - axis] = Math.max(...boxes.map((box) => box[3 - axis])) + 2 * GAP;
    size[1] += GROUP_TITLE;
    for (const box of freeBoxes(size, taken)) {
      const [x, y] = centre(box);
      const distance = targets.reduce((sum, target) => sum + Math.hypot(x - target[0], y - target[1]), 0);
      if (distance < best.distance) best = { distance, axis, box };
    }
  }

  const next = [best.box[0] + GAP, best.box[1] + GAP + GROUP_TITLE + LiteGraph.NODE_TITLE_HEIGHT];
  nodes.forEach((node, index) => {
    node.pos = [...next];
    next[best.axis] += boxes[index][best.axis + 2] + GAP;
  });
  const group = new LiteGraph.LGraphGroup(title);
  [group.pos, group.size] = [best.box.slice(0, 2), best.box.slice(2)];
  graph.add(group);
}

/** Those of this title that no node lies on, but for one that is `leaving`. */
export function removeEmptyGroups(graph, title, leaving) {
  const boxes = graph.nodes.filter((node) => node !== leaving).map(boxOf);
  for (const group of graph.groups.filter((group) => group.title === title))
    if (!boxes.some((box) => overlap(box, frameOf(group)))) graph.remove(group);
}

/** Moves the view no further than it takes to show the node, or the foot of a tall one. */
export function bringIntoView(canvas, node) {
  const whole = canvas.canvas.getBoundingClientRect();
  const free = document.querySelector(".graph-canvas-panel")?.getBoundingClientRect(); // the sidebar covers the rest
  const { x, y, width, height } = free?.width ? free : whole;
  const view = [x - whole.x, y - whole.y, width, height];
  const { scale, offset } = canvas.ds;
  const box = boxOf(node);
  for (const axis of [0, 1]) {
    const start = (box[axis] + offset[axis]) * scale - view[axis];
    const end = start + box[axis + 2] * scale;
    offset[axis] += Math.min(Math.max(TOOLBARS - start, 0), view[axis + 2] - TOOLBARS - end) / scale;
  }
}
