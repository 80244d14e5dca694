import { chart, sparkline } from "./charts.js";
import { ago, clock, compact, duration, full, html, patch, stamp } from "./dom.js";

const WORST_FIRST = ["STOP", "STALL", "WARN", "REWIND", "OK"];
const MOST_ROWS = 200;
const [main, error, updated, filter] = ["main", "#error", "#updated", "#filter"].map((each) => document.querySelector(each));
const fragment = () => new URLSearchParams(location.hash.slice(1));

// A fragment is never sent to a server, and is gone from the address bar once it has been read.
function takeToken() {
  if (!fragment().has("token")) return;
  sessionStorage.setItem("token", fragment().get("token"));
  history.replaceState(null, "", "#");
}

async function call(method, path, job) {
  const headers = { Authorization: `Bearer ${sessionStorage.getItem("token") ?? ""}` };
  const answer = await fetch(`api/${path}?${new URLSearchParams({ job: job ?? "" })}`, { method, headers }).catch(() => {
    throw new Error("The server does not answer. Is “offsets ui” still running?");
  });
  if (answer.status === 401) throw new Error("This page needs its token: add #token=… to the address.");
  const body = await answer.json();
  if (!answer.ok) throw new Error(body.error);
  return body;
}

const badges = (job) => [
  html("span", { class: `badge ${job.health}` }, job.health),
  html("span", { class: `state ${job.state}` }, job.paused && job.state !== "paused" ? `${job.state}, paused` : job.state),
];

const figures = (pairs) =>
  html("dl", { class: "figures" }, pairs.map(([name, value]) => html("div", {}, html("dt", {}, name), html("dd", {}, value))));

const lagFigures = (job) => [["Lag", compact(job.total_lag)], ["Behind", duration(job.lag_seconds)], ["Last commit", ago(job.last_commit_at)]];

const card = (job) =>
  html("a", { class: `panel card ${job.health}`, href: `#${new URLSearchParams({ job: job.job })}` },
    html("div", { class: "title" }, html("h2", {}, job.job), badges(job)),
    figures(lagFigures(job)),
    job.cause ? html("p", { class: "cause" }, job.cause) : sparkline(job.recent_records));

function overview({ jobs }) {
  if (!jobs.length) {
    return html("div", { class: "panel blank" }, html("h1", {}, "No jobs yet"), html("p", {}, "A job appears here when its stream first runs."));
  }
  const count = (test) => full(jobs.filter(test).length);
  const matching = jobs
    .filter((job) => job.job.toLowerCase().includes(filter.value.toLowerCase()))
    .sort((a, b) => WORST_FIRST.indexOf(a.health) - WORST_FIRST.indexOf(b.health));
  return [
    html("section", { class: "panel summary" }, figures([
      ["Jobs", full(jobs.length)],
      ["Running", count((job) => job.state === "running")],
      ["Need attention", count((job) => job.health !== "OK")],
      ["Total lag", compact(jobs.reduce((sum, job) => sum + (job.total_lag ?? 0), 0))],
    ])),
    html("section", { class: "grid" }, matching.slice(0, MOST_ROWS).map(card)),
    matching.length > MOST_ROWS && html("p", { class: "empty" }, `${full(matching.length - MOST_ROWS)} more. Filter to find them.`),
    !matching.length && html("p", { class: "empty" }, "No job has that in its name."),
  ];
}

// A column is [heading, cell, class].
function table(title, rows, columns, whenEmpty) {
  const cells = (tag, content) => columns.map((column) => html(tag, { class: column[2] }, content(column)));
  return html("section", { class: "panel" }, html("h2", {}, title),
    rows.length
      ? html("div", { class: "scroll", tabindex: 0, role: "region", "aria-label": title }, html("table", {},
          html("thead", {}, html("tr", {}, cells("th", ([heading]) => heading))),
          html("tbody", {}, rows.slice(0, MOST_ROWS).map((row) => html("tr", {}, cells("td", ([, cell]) => cell(row)))))))
      : html("p", { class: "empty" }, whenEmpty),
    rows.length > MOST_ROWS && html("p", { class: "empty" }, `${full(rows.length - MOST_ROWS)} more.`));
}

function detail(job) {
  const alive = !["stopped", "crashed"].includes(job.state);
  const newest = (test) => job.history.filter(test).reverse();
  const batches = job.history.filter((entry) => entry.kind === "batch" && entry.completed_at);
  const series = (value) => batches.map((batch, index) => [+new Date(batch.at), value(batch, batches[index - 1])]);
  const seconds = (from, to) => (new Date(to) - new Date(from)) / 1000;
  const button = (action, label, enabled) => html("button", { "data-action": action, class: action, disabled: !enabled && "" }, label);
  const time = ["Time", (entry) => stamp(entry.at), "time"];
  const number = (heading, name) => [heading, (row) => full(row[name]), "number"];
  return [
    html("section", { class: `panel head ${job.health}` },
      html("div", { class: "title" }, html("h1", {}, job.job), badges(job),
        html("div", { class: "actions" },
          job.paused ? button("resume", "Resume", true) : button("pause", "Pause", true),
          button("stop", "Stop", alive && job.state !== "stopping"))),
      figures([...lagFigures(job), ["Last batch", full(job.last_batch)], ["Host", job.run?.driver.host ?? "–"]]),
      [...new Set([job.cause, ...job.warnings])].filter(Boolean).map((cause) => html("p", { class: "cause" }, cause))),
    html("section", { class: "grid" },
      chart("Lag after each batch", series((batch) => batch.lag), compact),
      chart("Throughput", series((batch, before) => before && batch.records / Math.max(0.001, seconds(before.at, batch.at))), (rate) => `${compact(rate)}/s`),
      chart("Batch time", series((batch) => seconds(batch.planned_at, batch.at)), duration)),
    html("div", { class: "halves" },
      table("Partitions", [...job.partitions].sort((a, b) => b.lag - a.lag),
        [["Topic", (row) => row.topic], number("Partition", "partition"), number("Log start", "log_start"),
          number("Position", "offset"), number("Log end", "log_end"), number("Lag", "lag")], "No positions yet."),
      table("Runs", newest((entry) => entry.kind.startsWith("run_")), [time, ["What", (entry) => entry.message]], "It has not run yet."),
      table("History", newest((entry) => !entry.kind.startsWith("run_")), [time, ["What", (entry) => entry.message]], "Nothing has happened yet."),
      table("Dead letters", [...job.dead_letters].reverse(),
        [["Record", (row) => (row.topic ? `${row.topic}:${row.partition}:${row.offset}` : "–"), "time"],
          ["Reason", (row) => row.reason + (row.replayed ? " (replayed)" : "")], ["Value", (row) => row.value ?? "null", "code"]],
        "No record has been set aside.")),
  ];
}

let latest = 0, timer, shown;

function render() {
  const { job, data } = shown;
  filter.hidden = job !== null;
  document.title = job === null ? "offsets" : `${job} · offsets`;
  patch(main, html("main", {}, data && (job === null ? overview(data) : detail(data))));
}

function report(problem) {
  error.hidden = !problem;
  error.textContent = problem?.message ?? "";
  main.classList.toggle("stale", Boolean(problem));
}

async function refresh() {
  takeToken();
  const turn = ++latest, job = fragment().get("job");
  clearTimeout(timer);
  const [data, problem] = await call("GET", job === null ? "jobs" : "job", job).then((answer) => [answer], (failure) => [null, failure]);
  if (turn !== latest) return;
  shown = { job, data: data ?? (shown?.job === job ? shown.data : null) };
  render();
  report(problem);
  if (data) updated.textContent = `Updated ${clock(Date.now())}`;
  timer = setTimeout(refresh, 1500);
}

main.addEventListener("click", ({ target }) => {
  const action = target.dataset.action;
  if (!action || (action === "stop" && !confirm(`Stop ${shown.job}? Its batch finishes first. This page cannot start it again.`))) return;
  call("POST", action, shown.job).then(refresh, (problem) => alert(problem.message));
});
filter.addEventListener("input", () => shown && render());
addEventListener("hashchange", refresh);
refresh();
