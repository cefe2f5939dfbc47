/** A tensor's elements in row-major order. Every type is held in 32 bits: int64 as int32, bool as uint32. */
export type Elements = Float32Array | Int32Array | Uint32Array;

/** An input or output of the model. */
export interface Port {
  readonly name: string;
  readonly shape: readonly number[];
  /** The number of elements. */
  readonly size: number;
  /** The type in the ONNX model, such as "float32" or "int64". */
  readonly dtype: string;
  /** Which of the `Elements` holds it. */
  readonly array: "f32" | "i32" | "u32";
}

export interface Adapter {
  readonly name: string;
  /** Empty unless the browser tells. */
  readonly driver: string;
  /** The "GPU" is a renderer on the CPU. */
  readonly software: boolean;
}

/** Several models can share one. */
export interface Gpu {
  /** A `GPUDevice`; typed loosely so that these declarations need no others. */
  readonly device: object;
  readonly adapter: Adapter;
}

export interface Model {
  readonly name: string;
  readonly inputs: readonly Port[];
  readonly outputs: readonly Port[];
  readonly adapter: Adapter;
  /** The file of stored inputs and outputs that was exported with it. */
  readonly check: string;
  /** Takes a flat array for each input, by name. Runs that overlap take turns. */
  run(feed: Readonly<Record<string, ArrayLike<number | bigint | boolean>>>): Promise<Record<string, Elements>>;
  /** Frees the model's memory on the GPU. */
  destroy(): void;
}

export interface LoadOptions {
  /** By default the model opens a device of its own. */
  gpu?: Gpu;
  /** Told the bytes of weights that have arrived, and the bytes in all. */
  onProgress?: (done: number, total: number) => void;
}

/** The message says what the visitor can do about it. */
export class NoWebGpuError extends Error {}

/** A file is missing or damaged, or its download broke or stalled. The message names it, and says what to do. */
export class FileError extends Error {
  readonly file: string;
}

/**
 * Fetches a model.json, by default the one beside this module, and compiles its kernels while the weights arrive.
 * Rejects with a `FileError` unless each of these files is as it was exported. It can then be called again.
 */
export function load(url?: string | URL, options?: LoadOptions): Promise<Model>;

/** Takes the options of `navigator.gpu.requestAdapter`. Rejects with a `NoWebGpuError` if there is no adapter. */
export function openGpu(options?: {
  powerPreference?: "low-power" | "high-performance";
  forceFallbackAdapter?: boolean;
}): Promise<Gpu>;

/** Names a `GPUAdapter`. */
export function describe(adapter: object): Adapter;

/** Views of the tensors in one block of bytes, such as the stored ones that check.json lists. */
export function tensorsIn(
  bytes: ArrayBuffer,
  entries: readonly (Pick<Port, "name" | "array" | "size"> & { readonly offset: number })[],
): Record<string, Elements>;

/** `fetch`, but a status other than success rejects. */
export function download(url: string | URL, options?: RequestInit): Promise<Response>;

/** Fetches and verifies a JSON file of an export. `address` is where it was found, after redirects. */
export function readJson(url: string | URL): Promise<{ contents: any; address: string }>;

/** Fetches and verifies a .bin file of an export. `onBytes` is told how many have arrived. */
export function readTensors(
  url: string | URL,
  options?: { size?: number; onBytes?: (count: number) => void },
): Promise<ArrayBuffer>;

/** In hexadecimal. */
export function sha256(data: string | ArrayBuffer): Promise<string>;

/** The error for a file that is not as it was exported. */
export function damaged(url: string | URL): FileError;
