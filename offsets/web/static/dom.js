// Everything reaches the page as a text node or an attribute, never as markup.

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (value !== false && value != null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter((child) => child != null && child !== false));
  return element;
}

export const html = (tag, attributes = {}, ...children) => filled(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

// Changes only what differs, so that focus, selection and scrolling survive an update.
export function patch(shown, wanted) {
  const fresh = [...wanted.childNodes];
  while (shown.childNodes.length > fresh.length) shown.lastChild.remove();
  fresh.forEach((node, index) => {
    const old = shown.childNodes[index];
    if (!old) return shown.append(node);
    if (old.isEqualNode(node)) return;
    if (old.nodeName !== node.nodeName || !node.attributes) return old.replaceWith(node);
    for (const name of old.getAttributeNames()) if (!node.hasAttribute(name)) old.removeAttribute(name);
    for (const { name, value } of node.attributes) old.setAttribute(name, value);
    patch(old, node);
  });
}

const compactFormat = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });
const fullFormat = new Intl.NumberFormat("en");
export const compact = (number) => (number == null ? "–" : compactFormat.format(number));
export const full = (number) => (number == null ? "–" : fullFormat.format(number));

export function duration(seconds) {
  if (seconds == null) return "–";
  if (seconds > 0 && seconds < 1) return `${Math.round(seconds * 1000)} ms`;
  const [size, unit] = [[86400, "d"], [3600, "h"], [60, "min"]].find(([each]) => seconds >= each) ?? [1, "s"];
  return `${compact(seconds / size)} ${unit}`;
}

export const ago = (time) => (time ? `${duration(Math.max(0, Math.round((Date.now() - new Date(time)) / 1000)))} ago` : "never");
export const clock = (time) => new Date(time).toLocaleTimeString([], { hour12: false });
export const stamp = (time) => `${new Date(time).toLocaleDateString([], { month: "short", day: "numeric" })} ${clock(time)}`;
