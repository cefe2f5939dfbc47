// Plays a model that `ulpine export-web` compiled. model.json names every buffer, kernel and dispatch, so this file
// only makes the WebGPU calls: it knows nothing of operators, layouts or tiles. The types are in player.d.ts.

const FORMAT = 1;
const SEAL = /,"sha256":"([0-9a-f]{64})"}\s*$/;
const STALL_SECONDS = 20;
const REPAIR = "Upload the folder again, or export the model again.";
const ARRAYS = { f32: Float32Array, i32: Int32Array, u32: Uint32Array };

export class NoWebGpuError extends Error {
  name = "NoWebGpuError";
}

export class FileError extends Error {
  name = "FileError";

  constructor(url, problem, options) {
    const file = new URL(url, globalThis.location?.href).pathname.split("/").at(-1);
    super(`${file} ${problem}`, options);
    this.file = file;
  }
}

export async function openGpu(options = { powerPreference: "high-performance" }) {
  if (!globalThis.isSecureContext) {
    throw new NoWebGpuError("WebGPU needs a secure page. Open this one over https, or from localhost.");
  }
  if (!navigator.gpu) {
    throw new NoWebGpuError("This browser has no WebGPU. Try a current Chrome, Edge, Firefox or Safari.");
  }
  const adapter = await navigator.gpu.requestAdapter(options);
  if (!adapter) {
    throw new NoWebGpuError(
      "This browser knows WebGPU but offers no GPU. Turn on hardware acceleration in its settings, or update the " +
        "graphics driver. In Chrome, chrome://gpu gives the reason.",
    );
  }
  return { device: await adapter.requestDevice(), adapter: describe(adapter) };
}

export function describe(adapter) {
  const { vendor, architecture, description, driver, isFallbackAdapter } = adapter.info ?? {};
  return {
    name: description || [vendor, architecture].filter(Boolean).join(" ") || "unnamed adapter",
    driver: driver ?? "",
    software: Boolean(isFallbackAdapter ?? adapter.isFallbackAdapter),
  };
}

export async function load(url = new URL("model.json", import.meta.url), { gpu, onProgress } = {}) {
  const ownsDevice = !gpu;
  const { device, adapter } = gpu ?? (await openGpu());
  const buffers = [];
  const release = () => (ownsDevice ? device.destroy() : buffers.forEach((buffer) => buffer.destroy()));
  const allocate = (size, usage) => {
    buffers.push(device.createBuffer({ size, usage }));
    return buffers.at(-1);
  };
  try {
    const { contents: manifest, address } = await readJson(url);
    const plan = manifest.plans.find(({ software }) => software === adapter.software) ?? manifest.plans[0];
    const { STORAGE, UNIFORM, COPY_SRC, COPY_DST } = GPUBufferUsage;
    const [weights, working] = await guarded(device, () =>
      [manifest.weights, plan.working].map((list) =>
        list.map(({ bytes }) => allocate(bytes, STORAGE | UNIFORM | COPY_SRC | COPY_DST)),
      ),
    );
    const [pipelines] = await Promise.all([
      Promise.all(plan.kernels.map((kernel) => compile(device, kernel))),
      fill(device, weights, manifest.weights, address, onProgress),
    ]);
    const play = await guarded(device, () => prepare(device, plan, pipelines, { weights, working }, allocate));
    let last = Promise.resolve();
    return {
      name: manifest.name,
      inputs: manifest.inputs,
      outputs: manifest.outputs,
      check: manifest.check,
      adapter,
      async run(feed) {
        const given = new Map(manifest.inputs.map((port) => [port.name, elements(port, feed)]));
        const stranger = Object.keys(feed).find((name) => !given.has(name));
        if (stranger !== undefined) throw new Error(`The model has no input ${JSON.stringify(stranger)}.`);
        // Runs take turns, because they share the buffers.
        const turn = last.then(() => play(given));
        last = turn.catch(() => {});
        const results = await turn;
        return Object.fromEntries(
          manifest.outputs.map(({ name, array, size }) => [name, new ARRAYS[array](results.get(name), 0, size)]),
        );
      },
      destroy: release,
    };
  } catch (error) {
    release();
    throw error;
  }
}

// Cuts the tensors that `entries` describe out of one block of bytes.
export function tensorsIn(bytes, entries) {
  const named = ({ name, array, offset, size }) => [name, new ARRAYS[array](bytes, offset, size)];
  return Object.fromEntries(entries.map(named));
}

export async function download(url, options) {
  const response = await fetch(url, options);
  if (response.ok) return response;
  const isMissing = response.status === 404;
  const remedy = isMissing ? REPAIR : "Try again later.";
  throw new FileError(url, `${isMissing ? "is missing" : "was not served"} (status ${response.status}). ${remedy}`);
}

export async function sha256(data) {
  const bytes = typeof data === "string" ? new TextEncoder().encode(data) : data;
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", bytes));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

export const damaged = (url) => new FileError(url, `is incomplete, or has changed since the export. ${REPAIR}`);

// A document ends in the hash of all before it. Those of Ulpine 0.1 have none.
export function readJson(url) {
  return read(url, { cache: "no-cache" }, async (bytes) => {
    const text = new TextDecoder().decode(bytes);
    const contents = await new Response(text).json().catch(() => null);
    if (contents?.format === undefined) throw damaged(url);
    const seal = SEAL.exec(text);
    const needsSeal = contents.sealed || contents.sha256;
    if (needsSeal && seal?.[1] !== (await sha256(text.slice(0, seal?.index)))) throw damaged(url);
    if (contents.format === FORMAT) return contents;
    throw new FileError(url, `has format ${contents.format}, and this player reads ${FORMAT}. Export the model again.`);
  });
}

// A file of tensors is named by the start of its hash.
export async function readTensors(url, { size, onBytes } = {}) {
  const { contents } = await read(url, { onBytes }, async (bytes) => {
    if (size !== undefined && bytes.byteLength !== size) {
      throw new FileError(url, `has ${bytes.byteLength} bytes instead of ${size}. ${REPAIR}`);
    }
    if (!String(url).endsWith(`-${(await sha256(bytes)).slice(0, 12)}.bin`)) throw damaged(url);
    return bytes;
  });
  return contents;
}

// The browser's cache may hold a bad copy of a file that is sound by now, so a failure is tried once more, past it.
async function read(url, options, verified) {
  async function attempt(cache) {
    const { bytes, address } = await receive(url, { ...options, cache });
    return { contents: await verified(bytes), address };
  }
  try {
    return await attempt(options.cache);
  } catch (error) {
    if (error.cause?.name === "AbortError") throw error; // the visitor has waited long enough
    return attempt("reload");
  }
}

// Counts the chunks of all downloads, since one may rightly wait in the browser's queue for as long as others move.
let chunks = 0;

async function receive(url, { cache, onBytes }) {
  const controller = new AbortController();
  let [seen, idle, received] = [chunks, 0, 0];
  const watch = setInterval(() => {
    [seen, idle] = [chunks, seen === chunks ? idle + 1 : 0];
    if (idle >= STALL_SECONDS) controller.abort();
  }, 1000);
  function transform(chunk, stream) {
    chunks += 1;
    onBytes?.((received += chunk.byteLength));
    stream.enqueue(chunk);
  }
  try {
    const response = await download(url, { cache, signal: controller.signal });
    const bytes = await new Response(response.body?.pipeThrough(new TransformStream({ transform }))).arrayBuffer();
    return { bytes, address: response.url };
  } catch (error) {
    if (error instanceof FileError) throw error;
    const { aborted, reason } = controller.signal;
    const problem = aborted ? `stalled for ${STALL_SECONDS} seconds` : "did not arrive whole";
    throw new FileError(url, `${problem}. Check the connection, and try again.`, { cause: reason ?? error });
  } finally {
    clearInterval(watch);
  }
}

// WebGPU reports a failure only to those who ask. A run that failed unasked would deliver stale numbers.
async function guarded(device, work) {
  const kinds = ["validation", "out-of-memory", "internal"];
  kinds.forEach((kind) => device.pushErrorScope(kind));
  let result, errors;
  try {
    result = work();
  } finally {
    errors = Promise.all(kinds.map(() => device.popErrorScope()));
  }
  const [value, reports] = await Promise.allSettled([result, errors]);
  const failure = reports.value?.find(Boolean);
  if (failure) throw new Error(`WebGPU failed: ${failure.message}`);
  if (value.status === "rejected") throw value.reason;
  return value.value;
}

async function fill(device, buffers, files, base, onProgress) {
  const total = files.reduce((sum, { bytes }) => sum + bytes, 0);
  const counts = files.map(() => 0);
  await Promise.all(
    files.map(async ({ file, bytes: size }, index) => {
      function onBytes(count) {
        counts[index] = count;
        onProgress?.(counts.reduce((sum, each) => sum + each), total);
      }
      const data = await readTensors(new URL(file, base), { size, onBytes });
      await guarded(device, () => device.queue.writeBuffer(buffers[index], 0, data));
    }),
  );
}

async function compile(device, { name, subject, source, bindings }) {
  const module = device.createShaderModule({ label: name, code: source });
  const entries = bindings.map((type, binding) => ({ binding, visibility: GPUShaderStage.COMPUTE, buffer: { type } }));
  const layout = device.createPipelineLayout({ bindGroupLayouts: [device.createBindGroupLayout({ entries })] });
  try {
    return await device.createComputePipelineAsync({ label: name, layout, compute: { module, entryPoint: "main" } });
  } catch (error) {
    const { messages } = await module.getCompilationInfo();
    const { lineNum, message } = messages.find(({ type }) => type === "error") ?? error;
    const where = lineNum ? ` at line ${lineNum}` : "";
    const line = lineNum ? `\n${source.split("\n")[lineNum - 1].trim()}` : "";
    throw new Error(`${subject}: the browser rejected the kernel ${name}${where}: ${message}${line}`);
  }
}

// Gives the function that makes one run.
function prepare(device, plan, pipelines, homes, allocate) {
  const range = ([home, index, offset, size]) => ({ buffer: homes[home][index], offset, size });
  const steps = plan.dispatches.map(({ kernel, ranges, workgroups }) => {
    const pipeline = pipelines[kernel];
    const entries = ranges.map((place, binding) => ({ binding, resource: range(place) }));
    return { pipeline, workgroups, group: device.createBindGroup({ layout: pipeline.getBindGroupLayout(0), entries }) };
  });
  const reading = (place) => {
    const source = range(place);
    return { ...source, staging: allocate(source.size, GPUBufferUsage.MAP_READ | GPUBufferUsage.COPY_DST) };
  };
  const outputs = plan.outputs.map((output) => reading(output.range));
  const fault = plan.faults && reading(plan.faults.range);
  const reads = fault ? [...outputs, fault] : outputs;
  let lost = "";
  device.lost.then(({ message }) => (lost = `The GPU was lost: ${message}`));

  function submit(given) {
    for (const input of plan.inputs) device.queue.writeBuffer(range(input.range).buffer, 0, given.get(input.name));
    const encoder = device.createCommandEncoder();
    if (fault) encoder.clearBuffer(fault.buffer);
    const pass = encoder.beginComputePass();
    for (const { pipeline, group, workgroups } of steps) {
      pass.setPipeline(pipeline);
      pass.setBindGroup(0, group);
      pass.dispatchWorkgroups(...workgroups);
    }
    pass.end();
    for (const { buffer, offset, size, staging } of reads) encoder.copyBufferToBuffer(buffer, offset, staging, 0, size);
    device.queue.submit([encoder.finish()]);
    return Promise.all(reads.map(({ staging }) => staging.mapAsync(GPUMapMode.READ)));
  }

  return async (given) => {
    try {
      await guarded(device, () => submit(given));
      const failedCheck = fault && new Uint32Array(fault.staging.getMappedRange())[0];
      if (failedCheck) throw new Error(plan.faults.messages[failedCheck - 1]);
      return new Map(plan.outputs.map(({ name }, index) => [name, outputs[index].staging.getMappedRange().slice(0)]));
    } catch (error) {
      throw lost ? new Error(lost, { cause: error }) : error;
    } finally {
      reads.forEach(({ staging }) => staging.unmap());
    }
  };
}

// A copy, so that the caller may reuse its array while the run waits for its turn.
function elements({ name, array, shape, size }, feed) {
  const subject = `The input ${JSON.stringify(name)}`;
  if (!Object.hasOwn(feed, name)) throw new Error(`${subject} is missing.`);
  const values = feed[name];
  if (values?.length !== size) {
    throw new Error(`${subject} needs a flat array of ${size} elements, for the shape [${shape}].`);
  }
  if (values instanceof ARRAYS[array]) return values.slice();
  const copy = ARRAYS[array].from(values, Number);
  const changed = array === "f32" ? -1 : copy.findIndex((value, index) => value !== Number(values[index]));
  if (changed >= 0) throw new Error(`${subject} holds ${values[changed]}, which does not fit in ${array}.`);
  return copy;
}
