const POLL_MS = 2000;
const TIMEOUT_MS = 10000;
const KEY = "pteron-credential";
const TONES = { ready: "good", loading: "warn", failed: "bad", unloaded: "quiet" };
const NOTHING = "–";

const find = (id) => document.getElementById(id);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);

/** Strings among the children become text, never markup. */
function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children.filter((child) => child || child === 0));
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const pill = (tone, text) => element("span", `pill ${tone}`, text);
const dot = (background) => styled(element("span", "dot"), { background });

/** Neighbours in the list are far apart in hue. */
const colour = (position) => `oklch(0.68 0.13 ${(185 + position * 137.5) % 360})`;

function figure(value) {
  if (value >= 100) return Math.round(value).toLocaleString("en");
  return value.toLocaleString("en", { maximumSignificantDigits: value < 1 ? 2 : 3 });
}

function bytes(count) {
  const units = ["B", "KiB", "MiB", "GiB", "TiB"];
  const power = Math.min(Math.floor(Math.log2(Math.max(count, 1)) / 10), units.length - 1);
  return `${figure(count / 1024 ** power)} ${units[power]}`;
}

/** An estimate, so it gets two digits. */
function latency(seconds) {
  const rounded = Number(seconds.toPrecision(2));
  return rounded < 1 ? `${figure(rounded * 1000)} ms` : `${figure(rounded)} s`;
}

function age(seconds) {
  const units = [
    [86400, "d"],
    [3600, "h"],
    [60, "min"],
  ];
  const [size, unit] = units.find(([size]) => seconds >= size) ?? [1, "s"];
  return `${Math.floor(seconds / size)} ${unit}`;
}

const waiting = (model) => sum(model.versions, (version) => version.waiting);
const replicas = (model) =>
  model.versions.flatMap(({ number, replicas }) =>
    replicas.map((replica) => ({ ...replica, model, number })),
  );

function totals({ models, sessions }) {
  const tile = (title, ...value) =>
    element("div", "card", element("dt", "quiet", title), element("dd", "", ...value));
  const rate = (key) => sum(models, (model) => model.recent?.[key] ?? 0);
  const failures = rate("failure_rate");
  const loaded = models.filter((model) => replicas(model).length).length;
  return [
    tile("Calls a second", figure(rate("rate"))),
    tile("Failures a second", element("span", failures ? "bad" : "", figure(failures))),
    tile("Waiting", figure(sum(models, waiting))),
    tile("Models loaded", loaded, element("span", "quiet", ` of ${models.length}`)),
    tile("Sessions", figure(sessions)),
  ];
}

/** What holds a device's memory, largest first. */
function tenants(device, models) {
  const here = models.flatMap(replicas).filter((replica) => replica.device === device.name);
  const list = here
    .sort((a, b) => b.used - a.used)
    .map(({ model, number, used, retired }) => ({
      name: model.name,
      note: retired ? `v${number}, retiring` : `v${number}`,
      background: model.colour,
      used,
    }));
  const used = device.used - sum(here, (replica) => replica.used);
  if (used > 0) list.push({ name: "Working memory", background: "var(--other)", used });
  return list;
}

/** The share of the time between two reports that a device spent running calls. */
function load(device, status, earlier) {
  if (!device.runs_models) return "runs no models";
  const then = earlier?.devices.find(({ name }) => name === device.name);
  if (!then || status.uptime <= earlier.uptime) return "";
  const share = (device.busy - then.busy) / (status.uptime - earlier.uptime);
  return `${Math.round(100 * Math.min(Math.max(share, 0), 1))}% busy`;
}

function deviceCard(device, status, earlier) {
  const held = tenants(device, status.models);
  const share = (used) => (100 * used) / Math.max(device.limit, 1);
  const segment = ({ name, background, used }) => {
    const node = styled(element("span", ""), { background, width: `${share(used)}%` });
    node.title = `${name}: ${bytes(used)}`;
    return node;
  };
  const tenant = ({ name, note, background, used }) =>
    element(
      "li",
      "line",
      dot(background),
      element("span", "name", name),
      element("span", "quiet", note),
      element("span", "end quiet", bytes(used)),
    );

  return element(
    "section",
    "card",
    element(
      "div",
      "line",
      element("h3", "", device.name),
      device.simulated && pill("quiet", "simulated"),
      device.fault && pill("bad", "failed"),
      device.under_pressure && pill("warn", "nearly full"),
      element("span", "end quiet", load(device, status, earlier)),
    ),
    element("div", "quiet name", device.description),
    device.fault && element("p", "problem", device.fault),
    element("div", "bar", ...held.map(segment)),
    element(
      "div",
      "line",
      element("strong", "", bytes(device.used)),
      element("span", "quiet", `of ${bytes(device.limit)}`),
      element("strong", "end", `${Math.round(share(device.used))}% full`),
    ),
    held.length
      ? element("ul", "", ...held.map(tenant))
      : element("p", "quiet", "Nothing is here."),
  );
}

function trend(rates, color) {
  const peak = Math.max(...rates, 0);
  const bar = (rate) => styled(element("span", ""), { height: `${(100 * rate) / (peak || 1)}%` });
  const node = styled(element("div", "trend", ...rates.map(bar)), { color });
  node.title = `Peak: ${figure(peak)} calls a second`;
  return node;
}

function modelRows(model) {
  const { name, versions, recent } = model;
  const main = versions.find((version) => version.default) ?? versions[0];
  const others = versions.length > 1 ? ` +${versions.length - 1}` : "";
  const devices = [...new Set(replicas(model).map((replica) => replica.device))];
  const [rate, failures] = [recent?.rate ?? 0, recent?.failure_rate ?? 0];
  const cell = (...children) => element("td", "", ...children);
  const number = (text, tone = "") =>
    element("td", `number ${text ? tone : "quiet"}`, text || NOTHING);

  const row = element(
    "tr",
    "",
    cell(
      dot(model.colour),
      element("strong", "", name),
      element("span", "quiet", ` v${main.number}${others}`),
    ),
    cell(pill(TONES[main.state], main.state)),
    element("td", devices.length ? "" : "quiet", devices.join(", ") || NOTHING),
    cell(recent && trend(recent.trend, model.colour)),
    number(rate && figure(rate)),
    number(rate && latency(recent.p50)),
    number(rate && latency(recent.p99)),
    number(failures && `${figure((100 * failures) / (rate + failures))}%`, "bad"),
    number(waiting(model) && figure(waiting(model)), "warn"),
  );
  const problems = versions
    .filter((version) => version.problem)
    .map(({ number, problem }) => element("p", "problem", `v${number}: ${problem}`));
  const details = [...versions.filter((version) => version.text).map(textNote), ...problems];
  return details.length ? [row, wideRow("detail", ...details)] : [row];
}

function textNote({ number, text: { context, generating, tokens } }) {
  const now = `${figure(generating)} generating, ${figure(tokens)} tokens so far`;
  return element("p", "note quiet", `v${number}: text, with a context of ${context}. ${now}.`);
}

function wideRow(className, ...children) {
  const cell = element("td", "", ...children);
  cell.colSpan = 9;
  return element("tr", className, cell);
}

function render(status, earlier) {
  const { models, devices } = status;
  models.forEach((model, position) => {
    model.colour = colour(position);
  });
  const empty = wideRow("quiet", "The repository holds no models.");

  find("about").textContent = `${status.version} · up ${age(status.uptime)}`;
  find("totals").replaceChildren(...totals(status));
  find("devices").replaceChildren(...devices.map((one) => deviceCard(one, status, earlier)));
  find("models").replaceChildren(...(models.length ? models.flatMap(modelRows) : [empty]));
}

function announce(health, notice) {
  if (find("health").textContent !== (health?.textContent ?? "")) {
    find("health").replaceChildren(health ?? "");
  }
  if (find("notice").textContent !== notice) find("notice").textContent = notice;
  find("notice").hidden = !notice;
}

function askForCredential(notice) {
  sessionStorage.removeItem(KEY);
  for (const id of ["about", "totals", "devices", "models"]) find(id).replaceChildren();
  announce(null, notice);
  find("status").hidden = find("sign-out").hidden = true;
  find("sign-in").hidden = false;
  find("key").focus();
}

let earlier = null;
let timer = 0;

async function refresh() {
  const key = sessionStorage.getItem(KEY);
  try {
    const reply = await fetch("status", {
      headers: key ? { authorization: `Bearer ${key}` } : {},
      signal: AbortSignal.timeout(TIMEOUT_MS),
    });
    const body = await reply.json();
    // Signed out meanwhile.
    if (key !== sessionStorage.getItem(KEY)) return;
    if ([401, 403].includes(reply.status)) return askForCredential(key ? body.error : "");
    if (!reply.ok) throw new Error(body.error);

    announce(body.ready ? pill("good", "ready") : pill("warn", "not ready"), "");
    // A reader who is selecting text would lose it.
    if (getSelection().isCollapsed || find("status").hidden) render(body, earlier);
    earlier = body;
    find("sign-out").hidden = !key;
    find("status").hidden = false;
    find("status").classList.remove("stale");
  } catch (error) {
    announce(pill("bad", "no answer"), `Cannot read the status (${error.message}). Trying again.`);
    find("status").classList.add("stale");
  }
  schedule();
}

function schedule() {
  clearTimeout(timer);
  timer = setTimeout(() => (document.hidden ? schedule() : refresh()), POLL_MS);
}

find("sign-in").addEventListener("submit", (event) => {
  event.preventDefault();
  const key = find("key").value.trim();
  find("key").value = "";
  if (!/^[ -~]+$/.test(key)) return askForCredential("A credential holds only ASCII characters.");
  sessionStorage.setItem(KEY, key);
  find("sign-in").hidden = true;
  refresh();
});

find("sign-out").addEventListener("click", () => {
  clearTimeout(timer);
  askForCredential("");
});

refresh();
