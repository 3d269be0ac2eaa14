// The one way that the pack makes page content. A string child becomes a text node, never markup.

/** `tag` may carry classes, as in "div.row.ours". Children that are false, null or empty are left out. */
export function element(tag, properties = {}, ...children) {
  const [name, ...classes] = tag.split(".");
  const made = Object.assign(document.createElement(name), properties);
  made.classList.add(...classes);
  made.append(...children.flat(Infinity).filter(Boolean));
  return made;
}

/** Leaves what has not changed alone, so that the user's selection and scrolling survive a refresh. */
export function fill(parent, ...children) {
  const next = element("div", {}, children);
  if (next.innerHTML !== parent.innerHTML) parent.replaceChildren(...next.childNodes);
}

/** The items, in lists that share a key. */
export function groupBy(items, key) {
  const groups = new Map();
  for (const item of items) groups.set(key(item), [...(groups.get(key(item)) ?? []), item]);
  return [...groups.values()];
}

export const note = (...text) => element("small", {}, text);
export const warning = (...text) => element("p.amdk-warning", {}, text);
export const button = (label, onclick) => element("button", { onclick }, label);

/** Says in `message` that it has copied the text, or offers it there. */
export async function copy(text, message) {
  try {
    await navigator.clipboard.writeText(text);
    fill(message, note("Copied. It holds no prompt, path or user name."));
  } catch {
    // A page that is served over plain HTTP from another machine has no clipboard.
    const box = element("textarea", { readOnly: true, rows: 8, wrap: "off" }, text);
    message.replaceChildren(note("The browser does not allow copying here. Copy the text from this box."), box);
    box.select();
  }
}
