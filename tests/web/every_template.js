// For one template: the action, the toggle, saving and reopening. Returns what the page would save and send.
async (text) => {
  const graph = app.rootGraph;
  const nodes = () => [graph, ...graph.subgraphs.values()].flatMap(({ nodes }) => nodes);
  // Without the checks for missing files, the new tab and the dialogs, which take most of the time.
  function open(workflow) {
    app.clean();
    graph.configure(workflow);
  }
  const copy = (value) => JSON.parse(JSON.stringify(value));
  async function state() {
    const made = copy(await app.graphToPrompt());
    // A 3D view sends its camera and a new snapshot each time.
    for (const { class_type, inputs } of Object.values(made.output))
      if (/^(Load|Preview|Save).*(3D|Splat|PointCloud)/.test(class_type))
        for (const name in inputs) if (!Array.isArray(inputs[name])) delete inputs[name];
    return made;
  }

  open(JSON.parse(text));
  const before = await state();
  await app.extensionManager.command.execute("AMDKernels.Add");
  const on = await state();
  const toggles = graph.nodes.flatMap((node) =>
    (node.widgets ?? []).filter(
      (widget) => (widget.label === "AMD kernels" || node.title === "AMD kernels") && node.getSlotFromWidget(widget)?.link == null,
    ),
  );
  for (const toggle of toggles) toggle.value = false;
  const off = await state();
  open({ ...copy(off.workflow), id: crypto.randomUUID() }); // the page keeps widgets' values by this id
  const reopened = await state();
  for (const node of nodes()) node.mode = 0;
  return JSON.stringify({ toggles: toggles.length, before, on, off, reopened, all_enabled: await state() });
};
