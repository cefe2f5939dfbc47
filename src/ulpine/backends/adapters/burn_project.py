"""The cargo projects around Burn's importer and around the code that it generates.

Repro scripts are made of these functions, so each imports what it needs.
"""

from __future__ import annotations

from typing import Any


def manifest(name: str, dependencies: list[str], optimised: bool) -> str:
    """Only the dependencies are optimised: a large generated model would take hours."""
    lines = ["[package]", f'name = "{name}"', 'edition = "2021"', "[workspace]", "[dependencies]", *dependencies]
    lines += ["[profile.dev]", "debug = false", "debug-assertions = false", "incremental = false"]
    if optimised:
        lines += ['[profile.dev.package."*"]', "opt-level = 2", "[profile.dev.build-override]", "opt-level = 0"]
    return "\n".join(lines) + "\n"


def main_source(generated: str, prelude: str, inputs: int, outputs: int) -> str:
    """A program that reads a folder's weights and N.in, and writes N.out. `prelude` names the backend."""
    import re

    signature = re.search(r"^impl[^\n]* Model\b.*?pub fn forward\(\s*&self,?(.*?)\)\s*->", generated, re.M | re.S)
    if signature is None or len(re.findall(r"\w+: ", signature[1])) != inputs:
        raise NotImplementedError("Burn's importer gave the model other inputs than it declares")
    results = ", ".join(f"y{index}" for index in range(outputs))
    loads = ", ".join(f"Load::load(read(folder, {index}), &device)" for index in range(inputs))
    stores = "".join(f"    write(folder, {index}, y{index}.store());\n" for index in range(outputs))
    return f"""#![allow(warnings)]
mod model;
use burn::prelude::*;
use burn::tensor::DType;
use std::path::Path;

{prelude}

/// On disk, words of 8 bytes: the kind, the rank, the axes and the values. Those of a float kind are f64, others i64.
struct Value {{ kind: i64, shape: Vec<usize>, words: Vec<i64> }}
const KINDS: [DType; 12] = [
    DType::F32, DType::F64, DType::F16, DType::BF16, DType::I64, DType::I32, DType::I16, DType::I8,
    DType::U64, DType::U32, DType::U16, DType::U8,
];

fn read(folder: &Path, index: usize) -> Value {{
    let bytes = std::fs::read(folder.join(format!("{{index}}.in"))).unwrap();
    let all: Vec<i64> = bytes.chunks(8).map(|word| i64::from_le_bytes(word.try_into().unwrap())).collect();
    let (shape, words) = all[2..].split_at(all[1] as usize);
    Value {{ kind: all[0], shape: shape.iter().map(|&size| size as usize).collect(), words: words.to_vec() }}
}}

fn write(folder: &Path, index: usize, value: Value) {{
    let head = [value.kind, value.shape.len() as i64].into_iter().chain(value.shape.iter().map(|&size| size as i64));
    let mut bytes = Vec::with_capacity(8 * value.words.len());
    for word in head.chain(value.words) {{ bytes.extend_from_slice(&word.to_le_bytes()); }}
    std::fs::write(folder.join(format!("{{index}}.out")), bytes).unwrap();
}}

trait Load {{ fn load(value: Value, device: &Place) -> Self; }}
trait Store {{ fn store(self) -> Value; }}

fn float(word: i64) -> f64 {{ f64::from_bits(word as u64) }}
fn bits(x: f64) -> i64 {{ x.to_bits() as i64 }}

macro_rules! tensor {{ ($kind:ty, $number:expr, $element:ty, $from:expr, $to:expr, $make:expr) => {{
    impl<const D: usize> Load for Array<D, $kind> {{
        fn load(value: Value, device: &Place) -> Self {{
            let shape = if value.shape.is_empty() {{ vec![1] }} else {{ value.shape }};
            let data = TensorData::new(value.words.into_iter().map($from).collect::<Vec<$element>>(), shape);
            $make(data, device, KINDS[value.kind as usize])
        }}
    }}
    impl<const D: usize> Store for Array<D, $kind> {{
        fn store(self) -> Value {{
            let shape = self.dims().to_vec();
            Value {{ kind: $number, shape, words: self.into_data().iter::<$element>().map($to).collect() }}
        }}
    }}
}} }}
tensor!(Float, 1, f64, float, bits, |data, device, kind| Self::from_data(data, (device, kind)));
tensor!(Int, 4, i64, |x| x, |x| x, |data, device, kind| Self::from_data(data, (device, kind)));
tensor!(Bool, 4, bool, |x| x != 0, |x| x as i64, |data, device: &Place, _| Self::from_data(data, device));

macro_rules! scalar {{ ($number:expr, $from:expr, $to:expr, $($type:ty),*) => {{ $(
    impl Load for $type {{ fn load(value: Value, _: &Place) -> Self {{ $from(value.words[0]) }} }}
    impl Store for $type {{
        fn store(self) -> Value {{ Value {{ kind: $number, shape: vec![], words: vec![$to(self)] }} }}
    }}
)* }} }}
scalar!(1, |x| float(x) as Self, |x| bits(x as f64), f32, f64);
scalar!(4, |x| x as Self, |x| x as i64, i64, i32, i16, i8, u64, u32, u16, u8);
scalar!(4, |x| x != 0, |x| x as i64, bool);

impl<const N: usize> Load for [i64; N] {{
    fn load(value: Value, _: &Place) -> Self {{ value.words.try_into().unwrap() }}
}}
impl<const N: usize> Store for [i64; N] {{
    fn store(self) -> Value {{ Value {{ kind: 4, shape: vec![N], words: self.to_vec() }} }}
}}

fn main() {{
    let argument = std::env::args().nth(1).unwrap_or("data".into());
    let (folder, device) = (Path::new(&argument), device());
    let model = Model::from_file(folder.join("model.bpk"), &device);
    let ({results}) = model.forward({loads});
{stores}}}
"""


def run_program(words: list[str], folder: Any, inputs: list[Any], outputs: int) -> list[Any]:
    """Outputs come as float64 or int64."""
    import subprocess

    import numpy as np

    floats = ["float32", "float64", "float16", "bfloat16"]
    kinds = [*floats, *(f"{sign}int{bits}" for sign in ("", "u") for bits in (64, 32, 16, 8))]
    for index, x in enumerate(inputs):
        head = np.array([kinds.index(x.dtype.name.replace("bool", "uint8")), x.ndim, *x.shape], "<i8")
        (folder / f"{index}.in").write_bytes(
            head.tobytes() + x.astype("<f8" if x.dtype.name in floats else "<i8").tobytes()
        )
    subprocess.run([*words, str(folder)], check=True)
    results = []
    for index in range(outputs):
        kind, rank = np.fromfile(folder / f"{index}.out", "<i8", 2)
        stored = np.fromfile(folder / f"{index}.out", "<i8", offset=16)
        (folder / f"{index}.out").unlink()
        results.append(stored[rank:].view("<f8" if kind == 1 else "<i8").reshape(stored[:rank]))
    return results


def run_project(model_path: Any, feed: Any, setup: dict[str, Any]) -> dict[str, Any]:
    """Leaves a whole cargo project beside the model, in which `cargo run` repeats this."""
    import subprocess
    from pathlib import Path

    here = Path(model_path).parent
    project, cargo = here / "project", ["cargo", "run", "--quiet", "--manifest-path"]
    for folder, dependencies in ((here / "importer", setup["importer"]), (project, setup["dependencies"])):
        (folder / "src").mkdir(parents=True, exist_ok=True)
        (folder / "Cargo.toml").write_text(manifest(folder.name, dependencies, folder is project))
    (here / "importer/src/main.rs").write_text(setup["importer_source"])
    subprocess.run([*cargo, str(here / "importer/Cargo.toml"), str(model_path), str(project / "data")], check=True)
    generated = (project / "data/model.rs").replace(project / "src/model.rs").read_text(encoding="utf-8")
    inputs, outputs = [feed[name] for name in setup["inputs"]], setup["outputs"]
    (project / "src/main.rs").write_text(main_source(generated, setup["prelude"], len(inputs), len(outputs)))
    results = run_program([*cargo, str(project / "Cargo.toml")], project / "data", inputs, len(outputs))
    return {name: x.reshape(()) if is_scalar else x for (name, is_scalar), x in zip(outputs, results, strict=True)}
