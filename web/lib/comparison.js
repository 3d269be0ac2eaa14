// The result of "Compare with stock", as bars and pictures and as Markdown.
import { api } from "../../../scripts/api.js";
import { element, note, warning } from "./dom.js";

const SIDES = { off: "Stock", on: "AMD kernels" };
const SAME = "The pictures are identical.";

const seconds = (value) => `${value.toFixed(value < 10 ? 2 : 1)} s`;
const gibibytes = (value) => `${(value / 2 ** 30).toFixed(2)} GiB`;

/** Each has a name, stock's figure and ours, how to write those, and what they come to. */
function rowsOf({ off, on }) {
  const timed = (name, of) => {
    const values = [off, on].map((side) => Math.max(of(side) ?? 0, 0));
    return {
      name,
      values,
      format: seconds,
      gain: values.every(Boolean) ? `${(values[0] / values[1]).toFixed(2)}×` : "",
    };
  };
  const rest = (side) => Object.values(side.stages).reduce((left, stage) => left - stage, side.seconds);
  const rows = Object.keys({ ...off.stages, ...on.stages }).map((name) => timed(name, (side) => side.stages[name]));
  rows.push(
    { ...timed("Everything else", rest), gain: "" },
    timed("Whole run", (side) => side.seconds),
  );
  if (!(off.peak_memory && on.peak_memory)) return rows;
  const values = [off.peak_memory, on.peak_memory];
  const gain = `${values[1] > values[0] ? "+" : "−"}${Math.abs((values[1] / values[0] - 1) * 100).toFixed(0)}%`;
  return [...rows, { name: "Peak GPU memory", values, format: gibibytes, gain }];
}

const urlOf = (picture) => api.apiURL(`/view?${new URLSearchParams(picture)}`);

async function pixelsOf(picture) {
  const image = await createImageBitmap(await (await fetch(urlOf(picture))).blob());
  const context = new OffscreenCanvas(image.width, image.height).getContext("2d");
  context.drawImage(image, 0, 0);
  return context.getImageData(0, 0, image.width, image.height).data;
}

/** How far the two pictures differ, as a sentence. */
export async function differenceOf({ off, on }) {
  if (!(off.picture && on.picture)) return "The workflow makes no picture to compare.";
  const [a, b] = await Promise.all([off.picture, on.picture].map(pixelsOf));
  if (a.length !== b.length) return "The pictures differ in size.";
  let [sum, squares] = [0, 0];
  for (let at = 0; at < a.length; at++) {
    if (at % 4 === 3) continue; // alpha
    sum += Math.abs(a[at] - b[at]);
    squares += (a[at] - b[at]) ** 2;
  }
  const count = (a.length / 4) * 3;
  const psnr = 10 * Math.log10((255 ** 2 * count) / squares);
  return sum
    ? `The pictures differ by ${(sum / count).toPrecision(2)} of 255 on average (PSNR ${psnr.toFixed(1)} dB).`
    : SAME;
}

const caveatOf = ({ on }) =>
  on.waited_for_tests && "The self-test was still running and took some of our time. Compare again.";

function describeRow({ name, values, format, gain }, longest) {
  const bars = values.map((value, ours) => {
    const track = element("span.amdk-bar", { role: "img", ariaLabel: `${name}, ${Object.values(SIDES)[ours]}` });
    track.style.setProperty("--length", value / longest);
    return element(`div.amdk-pair${ours ? ".amdk-ours" : ""}`, {}, track, element("span", {}, format(value)));
  });
  return element("div", {}, element("div.amdk-heading", {}, name, element("strong", {}, gain)), bars);
}

export function describeComparison(result, difference) {
  const rows = rowsOf(result);
  // Rows of one unit share a scale.
  const longest = ({ format }) => Math.max(...rows.flatMap((row) => (row.format === format ? row.values : [])));
  const figures = Object.entries(SIDES).map(([side, label]) => {
    const src = result[side].picture && urlOf(result[side].picture);
    return element(
      `figure${side === "on" ? ".amdk-ours" : ""}`,
      {},
      element("figcaption.amdk-tag", {}, label),
      src && element("a", { href: src, target: "_blank" }, element("img", { src, alt: `The picture from ${label}` })),
    );
  });
  return [
    caveatOf(result) && warning(caveatOf(result)),
    element("div.amdk-sides", {}, figures),
    note(difference),
    rows.map((row) => describeRow(row, longest(row))),
  ];
}

/** `machine` has the card and the versions, as pairs of a name and a value. */
export function markdownOf(result, difference, machine) {
  const rows = rowsOf(result).map(({ name, values, format, gain }) => [name, ...values.map(format), gain]);
  const table = [["", ...Object.values(SIDES), "Change"], ["---", "---:", "---:", "---:"], ...rows];
  return [
    table.map((cells) => `| ${cells.join(" | ")} |`).join("\n"),
    [difference, caveatOf(result)].filter(Boolean).join(" "),
    machine.map(([name, value]) => `- ${name}: ${value}`).join("\n"),
  ].join("\n\n");
}
