import { clock, html, svg } from "./dom.js";

// `points` are [time, value], oldest first.
function plot(points, top) {
  const [first, last] = [points[0][0], points.at(-1)[0]];
  const line = points.map(([x, y]) => `${(((x - first) / (last - first || 1)) * 100).toFixed(2)},${(39 - (y / top) * 38).toFixed(2)}`);
  return svg("svg", { viewBox: "0 0 100 40", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("polygon", { class: "area", points: `0,40 ${line.join(" ")} 100,40` }),
    svg("polyline", { class: "line", points: line.join(" ") }));
}

export function sparkline(values) {
  const points = values.map((value, index) => [index, value]);
  return html("div", { class: "spark", title: "Records in the last batches" }, points.length > 1 && plot(points, Math.max(...values, 1)));
}

export function chart(title, points, format) {
  const known = points.filter(([, value]) => value != null);
  const top = Math.max(0, ...known.map(([, value]) => value));
  return html("figure", { class: "panel chart" },
    html("figcaption", {}, html("span", {}, title), html("strong", {}, known.length ? format(known.at(-1)[1]) : "–")),
    known.length < 2
      ? html("p", { class: "empty" }, "Not enough batches yet.")
      : [
          html("div", { class: "axis" }, `peak ${format(top)}`),
          plot(known, top || 1),
          html("div", { class: "axis" }, html("span", {}, clock(known[0][0])), html("span", {}, clock(known.at(-1)[0]))),
        ]);
}
