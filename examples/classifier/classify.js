import { load, readJson } from "./model/player.js";

const CROP = 0.95; // ImageNet models expect the middle of a picture

const element = (id) => document.getElementById(id);
const duration = (ms) => (ms < 1000 ? `${ms.toFixed(ms < 100 ? 1 : 0)}\u00a0ms` : `${(ms / 1000).toFixed(1)}\u00a0s`);

function say(text, { busy = false, bad = false } = {}) {
  Object.assign(element("status"), { textContent: text, className: bad ? "bad" : "" });
  element("progress").hidden = !busy;
}

async function start() {
  element("again").hidden = true;
  say("Loading the model…", { busy: true });
  const begun = performance.now();
  const onProgress = (value, max) => Object.assign(element("progress"), { max, value });
  const [model, { contents: settings }] = await Promise.all([
    load("model/model.json", { onProgress }),
    readJson("classifier.json"),
  ]);
  const { name, software } = model.adapter;
  element("progress").removeAttribute("value");
  element("adapter").textContent = `Running on ${name}${software ? ", a software renderer, which is slow" : ""}.`;
  say("Ready for a picture.");
  return { model, settings, loading: performance.now() - begun };
}

function pixelsOf(image, shape, { channelsLast, mean, std }) {
  const [height, width] = shape.slice(channelsLast ? 1 : 2);
  const canvas = Object.assign(element("picture"), { width, height, hidden: false });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const scale = Math.max(width / image.width, height / image.height) / CROP;
  const [across, down] = [image.width * scale, image.height * scale];
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height); // behind a transparent picture
  context.drawImage(image, (width - across) / 2, (height - down) / 2, across, down);
  const { data } = context.getImageData(0, 0, width, height);
  const area = width * height;
  return new Float32Array(3 * area).map((_, at) => {
    const [pixel, channel] = channelsLast ? [Math.floor(at / 3), at % 3] : [at % area, Math.floor(at / area)];
    return (data[4 * pixel + channel] / 255 - mean[channel]) / std[channel];
  });
}

function softmax(logits) {
  const largest = logits.reduce((most, logit) => Math.max(most, logit));
  const weights = logits.map((logit) => Math.exp(logit - largest));
  const total = weights.reduce((sum, weight) => sum + weight);
  return weights.map((weight) => weight / total);
}

function topFive(scores, { probabilities }) {
  const shares = probabilities ? [...scores] : softmax([...scores]);
  if (!shares.every(Number.isFinite)) throw new Error("The model gave NaN or infinity, so there is no answer.");
  const chances = shares.map((chance, number) => ({ number, chance }));
  return chances.sort((a, b) => b.chance - a.chance).slice(0, 5);
}

function row(label, chance) {
  const item = document.createElement("li");
  item.style.setProperty("--share", `${100 * chance}%`);
  for (const textContent of [label, `${(100 * chance).toFixed(1)}%`]) {
    item.append(Object.assign(document.createElement("span"), { textContent }));
  }
  return item;
}

const ready = start();
let latest;

async function classify(file) {
  latest = file;
  const { model, settings, loading } = await ready;
  element("top").replaceChildren();
  element("times").textContent = "";
  say("Looking…", { busy: true });
  const begun = performance.now();
  const image = await createImageBitmap(file).catch(() => {
    element("picture").hidden = true;
    throw new Error(`This browser cannot read ${file.name} as a picture. Try a JPEG or a PNG.`);
  });
  if (file !== latest) return;
  const [[input], [output]] = [model.inputs, model.outputs];
  const pixels = pixelsOf(image, input.shape, settings);
  element("prompt").textContent = "Choose another";
  const prepared = performance.now();
  const scores = (await model.run({ [input.name]: pixels }))[output.name];
  const [preparing, running] = [prepared - begun, performance.now() - prepared].map(duration);
  if (file !== latest) return;
  const best = topFive(scores, settings);
  element("top").replaceChildren(...best.map(({ number, chance }) => row(settings.labels[number], chance)));
  element("times").textContent = `Model ${running} · picture ${preparing} · loaded in ${duration(loading)}`;
  say("");
}

const fail = (error) => say(error.message, { bad: true });
const take = ([file]) => file && classify(file).catch(fail);

ready.catch((error) => {
  element("drop").hidden = true;
  element("again").hidden = false;
  fail(error);
});
element("file").onchange = ({ target }) => take(target.files);
document.onpaste = ({ clipboardData }) => take(clipboardData.files);
document.ondragover = (event) => {
  event.preventDefault();
  element("drop").classList.add("over");
};
document.ondragleave = () => element("drop").classList.remove("over");
document.ondrop = (event) => {
  event.preventDefault();
  element("drop").classList.remove("over");
  take(event.dataTransfer.files);
};
