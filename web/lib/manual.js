// Pages of the pack's own manual, shown over ComfyUI's.
import { api } from "../../../scripts/api.js";
import { app } from "../../../scripts/app.js";
import { button, element } from "./dom.js";

const routeOf = (page) => `/amd_kernels/docs/${page}`;

async function open(page) {
  const answer = await api.fetchApi(routeOf(page));
  const text = answer.ok ? await answer.text() : "This copy of the pack has no such page.";
  // The text is ours, and ComfyUI sanitizes what it renders.
  const body = element("article", { innerHTML: app.extensionManager.renderMarkdownToHtml(text) });
  for (const image of body.querySelectorAll("img")) image.remove();
  for (const link of body.querySelectorAll("a")) {
    const [, other] = link.getAttribute("href")?.match(/^([\w-]+\.md)(#|$)/) ?? [];
    if (other) link.replaceWith(manualLink(other, link.textContent));
    else if (!link.getAttribute("href")?.startsWith("https:")) link.replaceWith(link.textContent);
  }
  const close = button("Close", () => dialog.close());
  const dialog = element("dialog.amdk.amdk-manual", { onclose: () => dialog.remove() }, close, body);
  document.querySelector(".amdk-manual")?.remove();
  document.body.append(dialog);
  dialog.showModal();
}

/** A frontend that cannot render Markdown opens the page as text. */
export function manualLink(page, label) {
  function onclick(event) {
    if (!app.extensionManager.renderMarkdownToHtml) return;
    event.preventDefault();
    open(page);
  }
  return element("a", { href: api.apiURL(routeOf(page)), target: "_blank", onclick }, label);
}
