// Runs the model on the stored inputs, and holds every run against the outputs and allowances that Ulpine stored.

import { NoWebGpuError, damaged, download, load, openGpu, readJson, readTensors, sha256, tensorsIn } from "./player.js";

const MOST_RUNS = 30;
const FEWEST_RUNS = 3; // the first includes warming up, so at least two are timed
const TIMING_MS = 2000;
const MISMATCH = "check.json belongs to another model. Upload the folder again, or export the model again.";

const element = (id) => document.getElementById(id);
const count = (number) => number.toLocaleString("en");
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)}\u00a0ms` : `${(ms / 1000).toFixed(1)}\u00a0s`);
const share = (x) => (x === 0 ? "0" : !Number.isFinite(x) ? "∞" : x < 1e-3 ? x.toExponential(1) : percent(x));
const percent = (x) => (x === Infinity ? "∞" : x > 0 && x < 1e-3 ? "< 0.1%" : `${count(+(100 * x).toPrecision(2))}%`);

function make(tag, text, className = "") {
  return Object.assign(document.createElement(tag), { textContent: text, className });
}

// A verdict ends the work, and stands even if a download is still reporting its progress.
function say(headline, detail, verdict) {
  if (document.body.dataset.verdict) return;
  element("headline").textContent = headline;
  element("detail").textContent = detail;
  element("status").className = `card ${verdict ?? ""}`;
  element("progress").hidden = Boolean(verdict);
  element("actions").hidden = !verdict;
  if (verdict) document.body.dataset.verdict = verdict;
}

// The latest comes first.
function fact(name, text) {
  element("facts").prepend(make("dt", name), make("dd", text));
}

function compare(name, got, stored) {
  const [expected, allowances] = [stored.expected[name], stored.allowances[name]];
  if (expected?.length !== got.length) throw new Error(MISMATCH);
  const found = { name, size: got.length, beyond: 0, used: 0, error: 0, example: "" };
  let largest = 0;
  expected.forEach((right, at) => {
    const same = got[at] === right || Object.is(got[at], right);
    const difference = same ? 0 : Math.abs(got[at] - right);
    const gap = Number.isNaN(difference) ? Infinity : difference;
    const used = gap === 0 || allowances[at] === Infinity ? 0 : gap / allowances[at];
    if (used > 1) found.beyond += 1;
    if (used > found.used) {
      const [mine, theirs] = [got[at], right].map((value) => (Number.isInteger(value) ? value : value.toPrecision(6)));
      Object.assign(found, { used, example: `Element ${count(at)} of ${name} is ${mine} and should be ${theirs}.` });
    }
    found.error = Math.max(found.error, gap);
    if (Number.isFinite(right)) largest = Math.max(largest, Math.abs(right));
  });
  return { ...found, error: found.error / (largest || 1) };
}

const worstOf = (rows) => rows.reduce((worst, row) => (row.used > worst.used ? row : worst));

function showOutputs(rows) {
  for (const { name, error, used, beyond, size } of rows) {
    const figures = [share(error), percent(used), `${count(beyond)} of ${count(size)}`];
    const row = element("outputs").tBodies[0].insertRow();
    row.append(make("td", name), ...figures.map((text) => make("td", text, beyond ? "number bad" : "number")));
  }
  element("outputs").hidden = false;
}

function rule(runs, { ifWithin, ifBeyond }) {
  const failed = runs.filter((rows) => worstOf(rows).beyond).length;
  if (failed) {
    const found = `${failed} of ${runs.length} runs differ from the stored outputs by more than rounding.`;
    if (ifBeyond) return say("Undecided", `${found} ${ifBeyond}`, "undecided");
    return say("Wrong", `${found} ${worstOf(runs.flat()).example}`, "wrong");
  }
  const found = `In all ${runs.length} runs, every output is within rounding of the exact result.`;
  return ifWithin ? say("Undecided", `${found} ${ifWithin}`, "undecided") : say("Sound", found, "sound");
}

// A changed script could compute or compare wrongly, and the device would get the blame.
async function verifyScript([file, digest]) {
  const text = await (await download(file)).text();
  if ((await sha256(text.replaceAll("\r", ""))) === digest) return;
  await reloadIfStale();
  throw damaged(file);
}

async function storedCase() {
  const { contents: check } = await readJson("check.json");
  const [bytes] = await Promise.all([readTensors(check.file), ...Object.entries(check.scripts ?? {}).map(verifyScript)]);
  const [feed, expected, allowances] = [check.inputs, check.expected, check.allowances].map((entries) =>
    tensorsIn(bytes, entries),
  );
  return { ...check, feed, expected, allowances };
}

async function check() {
  say("Loading…", "");
  fact("Browser", navigator.userAgent);
  const gpu = await openGpu();
  const { name, driver, software } = gpu.adapter;
  fact("Adapter", [name, driver, software && "not a real GPU"].filter(Boolean).join(", "));
  function onProgress(done, total) {
    Object.assign(element("progress"), { max: total, value: done });
    const megabytes = `${(done / 1e6).toFixed(1)} of ${(total / 1e6).toFixed(1)} MB`;
    say(done < total ? "Downloading the model…" : "Compiling the model…", megabytes);
  }
  const start = performance.now();
  const [model, stored] = await Promise.all([load("model.json", { gpu, onProgress }), storedCase()]);
  if (model.check !== stored.file) throw new Error(MISMATCH);
  const loading = performance.now() - start;
  if (model.name !== "model") element("model").textContent = model.name; // which is the name of one that had no file
  document.title = `${model.name}: Ulpine device check`;
  element("progress").removeAttribute("value");

  const [runs, times] = [[], []];
  const spent = () => times.slice(1).reduce((sum, time) => sum + time, 0);
  while (runs.length < FEWEST_RUNS || (runs.length < MOST_RUNS && spent() < TIMING_MS)) {
    say("Running the model…", `Run ${runs.length + 1}`);
    const before = performance.now();
    const outputs = await model.run(stored.feed);
    times.push(performance.now() - before);
    runs.push(model.outputs.map(({ name }) => compare(name, outputs[name], stored)));
  }
  const warm = times.slice(1).sort((a, b) => a - b);
  const median = (warm[(warm.length - 1) >> 1] + warm[warm.length >> 1]) / 2;
  const timing = `${duration(median)} a run (median of ${warm.length}); ${duration(times[0])} for the first`;
  fact("Time", `${timing}; ${duration(loading)} to load`);
  showOutputs(model.outputs.map((_, index) => worstOf(runs.map((rows) => rows[index]))));
  rule(runs, stored);
}

started();
element("copy").onclick = async ({ target }) => {
  const parts = ["status", "facts", "outputs"].map(element).filter(({ hidden }) => !hidden);
  try {
    await navigator.clipboard.writeText([document.title, ...parts.map(({ innerText }) => innerText)].join("\n\n"));
    target.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(document.querySelector("main"));
    target.textContent = "Selected: now copy it";
  }
};

check().catch((error) => {
  const headline = error instanceof NoWebGpuError ? "WebGPU is not available" : "Undecided: the model did not run";
  say(headline, error.message, "undecided");
  element("again").textContent = "Try again";
});
